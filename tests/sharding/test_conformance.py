"""The conformance check passes every Sharder that is right, and fails one that is not."""

import pytest

from algos import DPO
from examples.sharder import SplitOptimizer
from sharding import UserError
from sharding.backends import registry
from sharding.conformance import check
from tests.sharding.layouts import SHARDERS

OUTSIDE = "examples.sharder:SplitOptimizer"


@pytest.mark.parametrize("name", [*SHARDERS, "zero1", OUTSIDE])
def test_a_sharder_conforms(two_ranks, name):
    assert [len(passed) for passed in two_ranks(lambda: list(check(name)))] == [3, 3]


def test_one_process_conforms():
    assert len(list(check("none", use_cpu=True))) == 3


def test_a_sharder_that_averages_over_ranks_fails(two_ranks):
    def work():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("examples.sharder.SplitOptimizer.backward", lambda _, loss: (loss / 2).backward())
            list(check(OUTSIDE))

    assert all("The gradient's norm in a step" in str(error) for error in two_ranks.outcomes(work))


def test_an_outside_sharder_trains(same_as_alone):
    found = same_as_alone(DPO(), sharding=OUTSIDE)
    assert sum(rank["optimizer"] for rank in found.held) == pytest.approx(1)


def test_an_entry_point_names_a_sharder(tmp_path, monkeypatch):
    (tmp_path / "plugin-1.dist-info").mkdir()
    (tmp_path / "plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    (tmp_path / "plugin-1.dist-info/entry_points.txt").write_text(f"[policy_zoo.sharding]\nsplit = {OUTSIDE}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert registry.SHARDERS.find("split") is SplitOptimizer
    with pytest.raises(UserError, match="takes auto, split, none"):
        registry.SHARDERS.find("fsdp")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent:Thing", "Cannot load"),
        ("pathlib:Path", "not a Sharder"),
        ("sharding:Sharder", "lacks backward, place, step"),
        ("my-file.py:Thing", "Cannot load"),
    ],
)
def test_what_is_no_sharder_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        registry.SHARDERS.find(name)
