"""The benchmark with simulated ranks, at a small size. No time is asserted."""

import pytest

from benchmarks.bookkeeping import workload
from benchmarks.bookkeeping.__main__ import measure

STEP = workload.Workload(ranks=16, prompts=16, samples=2, tokens=4000, prompt_tokens=8)
MEGABYTES = 16 * 2 * 4000 * (9 + workload.CHARACTERS_PER_TOKEN) / 1e6  # all samples' arrays and texts


@pytest.fixture(autouse=True)
def small_vocabulary(monkeypatch):
    monkeypatch.setattr(workload, "VOCABULARY", 300)
    monkeypatch.setattr(workload, "WORDS", workload.WORDS[:300])


def test_a_rank_receives_about_its_share_of_the_tokens():
    costs = measure(STEP, rank=8, reads_all_tokens=False, log_completions=True)
    assert costs["mean_length"] == 4000
    assert MEGABYTES / 32 < costs["received_mb"] < MEGABYTES / 8


def test_rank_0_receives_the_log_and_a_subclass_all_tokens():
    costs = measure(STEP, rank=0, reads_all_tokens=True, log_completions=True)
    assert costs["received_mb"] == pytest.approx((MEGABYTES + costs["log_mb"]) * 15 / 16, rel=0.1)
