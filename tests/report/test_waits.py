"""What the report says of the `wait/` metrics. The times are written by the tests, and never measured."""

import json
from pathlib import Path

import pytest

from algos import GRPO
from algos.report.html_report import write_report
from algos.report.log_reader import RunLog
from algos.report.reporter import Reporter
from algos.report.waits import Waits
from tests.report.test_page import Page


def times(sampling=0, rewards=0, sync=0, **idle):
    """The metrics of a step of 100 s. With `sampler_idle`, servers sample."""
    waits = {"sampling": sampling, "rewards": rewards, "sync": sync, **idle}
    phases = {"step_time": 100, "sampling_time": sampling if idle else 40}
    return phases | {f"wait/{name}_time": seconds for name, seconds in waits.items()}


def waits_of(rows, **config):
    return Waits.of(RunLog(Path(), config, [row | {"step": step} for step, row in enumerate(rows, 1)], []))


@pytest.mark.parametrize(
    ("row", "max_staleness", "advice"),
    [
        (times(sampling=40, sync=15, sampler_idle=15), 2, "Add servers"),
        (times(sampling=40, sampler_idle=60), 0, "Give --max_staleness 1"),
        (times(rewards=30), 2, "--reward_workers for functions that compute, or raise --max_staleness from 2"),
        (times(sampling=1, rewards=50, sampler_idle=80), 1, "--reward_workers"),
        (times(sampling=12, sync=30, sampler_idle=30), 1, "NCCL"),
        (times(sampling=1, sync=5, sampler_idle=60), 1, "Give the trainer more GPUs"),
        (times(sampling=1, rewards=9, sync=9, sampler_idle=30), 1, None),
        (times(rewards=5), 0, None),
    ],
)
def test_it_names_the_side_to_add_to(row, max_staleness, advice):
    found = waits_of([row] * 8, max_staleness=max_staleness).advice
    assert advice in found if advice else found is None


def test_the_warm_up_and_the_last_batches_are_left_out():
    warm_up = [times(sampling=50, sync=50, sampler_idle=50)] * 6
    batch = [times(sampling=8, sync=2, sampler_idle=2), times(sampler_idle=10)]
    drained = [times(sampler_idle=100)] * 4
    waits = waits_of(warm_up + batch + drained, max_staleness=2, num_iterations=2)
    assert waits.evidence == (
        "Of the time of steps 7 to 8, the trainer waited 4% for samples, 0% for rewards and 1% for the weight "
        "transfer. The servers were idle for 6%."
    )
    assert waits_of(warm_up + drained, max_staleness=2, num_iterations=2) is None


def test_steps_without_the_metrics_are_left_out():
    older = [{"step_time": 100, "sampling_time": 40}] * 4
    assert waits_of(older) is None
    assert waits_of([*older, times(rewards=30)]).shares["rewards"] == 0.3
    assert waits_of([times() | {"sampling_time": 0}] * 4) is None  # as in a run that does not sample


def test_the_page_and_the_terminal_have_the_advice(run, caplog):
    folder = run(GRPO(), max_steps=5, max_staleness=1, learning_rate=0.01, prompts_per_step=2).output_dir
    record = RunLog.open(folder)
    assert Waits.of(record).sampler_idle is None
    slow_judge = [json.dumps(row | times(rewards=30)) + "\n" for row in record.steps]
    (folder / "metrics.jsonl").write_text("".join(slow_judge))

    caplog.clear()
    with caplog.at_level("INFO", logger="policy_zoo"):
        Reporter(folder, 5, draws=False).on_end(folder)
    write_report(folder / "report.html", [RunLog.open(folder)])
    page = " ".join(Page(folder / "report.html").text.split())
    for text in (caplog.text, page):
        assert "Scoring is the slow side" in text
        assert "steps 3 to 4, the trainer waited 30% for rewards and 0% for the weight transfer" in text
    assert "wait/" not in page.partition("Time by phase")[2].partition("Waiting")[0]


def test_a_stale_sample_is_shown_with_the_weights_that_it_came_from(run):
    folder = run(GRPO(), max_steps=3, max_staleness=1, learning_rate=0.01).output_dir
    write_report(folder / "report.html", [RunLog.open(folder)])
    page = Page(folder / "report.html").text
    assert "Before (step 1)" in page
    assert "After (step 3, from the weights after step 1)" in page
