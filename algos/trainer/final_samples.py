"""Sampling the run's first prompts once more, for the report to show before and after."""

from __future__ import annotations

import logging

from algos.data.row_stream import RowStream
from algos.outputs.jsonl_logs import FINAL_COMPLETIONS
from algos.outputs.run_directory import RunDirectory
from algos.report.log_reader import Line
from algos.report.sample_reader import SHOWN_SAMPLES, first_samples, rows_of_step
from algos.trainer.collector import Collector
from rollout import Group, Sampling

log = logging.getLogger("policy_zoo")


def log_final_samples(
    collector: Collector, stream: RowStream, directory: RunDirectory, sampling: Sampling, step: int
) -> None:
    """Write final_completions.jsonl from the model of `step`. That model is saved, so a failure is only a warning."""
    ranks = collector.ranks
    logged = ranks.on_first(lambda: [samples[0] for samples in first_samples(directory.folder)])
    is_done = ranks.on_first(lambda: any(rows_of_step(directory.folder / FINAL_COMPLETIONS, step)))  # before a resume
    if is_done or not logged:
        return
    rows = [_row_of(sample, index, stream) for index, sample in enumerate(logged)]
    try:
        groups = collector.generate(collector.order(0, rows, sampling, SHOWN_SAMPLES, greedy=False))
        directory.logs.add_final_completions(step, groups)
    except Exception as error:
        if not ranks.all_raised(error):
            raise
        log.warning("The model is saved, but the report lacks its samples. %s", error)


def _row_of(sample: Line, index: int, stream: RowStream) -> Group:
    """The row for which the logged `sample` was drawn. An environment needs all of its columns, which no log has."""
    if "episode" in sample:
        stream.position = sample["position"]
        [row] = stream.take(1)
        return row
    columns = {name: sample.get(name) for name in ("id", "gold")}  # the first release logged neither
    return Group(sample["prompt_ids"], prompt=sample["prompt"], columns=columns, position=index)
