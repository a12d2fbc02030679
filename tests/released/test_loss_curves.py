"""Short runs give the metrics that they gave at the release."""

import pytest

from tests.released.curves import assert_released_curve
from tests.released.tools import differences


@pytest.mark.parametrize("name", ["grpo", "remax", "dpo", "lora", "rloo"])
def test_a_run_gives_the_released_metrics(name, tmp_path):
    assert_released_curve(name, tmp_path)


@pytest.mark.parametrize("found", [[{"loss": 0.5002}], [{"loss": None}], [{"loss": float("nan")}], [{}], []])
def test_the_comparison_finds_a_changed_or_missing_value(found):
    assert list(differences(found, [{"loss": 0.5}]))


def test_the_comparison_allows_rounding_and_new_metrics():
    assert not list(differences([{"loss": 0.500001, "new": 1}], [{"loss": 0.5}]))
