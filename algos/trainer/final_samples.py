"""Sampling the run's first prompts once more, for the report to show before and after."""

from __future__ import annotations

import logging

from algos.outputs.jsonl_logs import FINAL_COMPLETIONS
from algos.outputs.run_directory import RunDirectory
from algos.report.sample_reader import SHOWN_SAMPLES, first_samples, rows_of_step
from algos.trainer.collector import Collector
from rollout import Group, Sampling

log = logging.getLogger("policy_zoo")


def log_final_samples(collector: Collector, directory: RunDirectory, sampling: Sampling, step: int) -> None:
    """Write final_completions.jsonl from the model of `step`. That model is saved, so a failure is only a warning."""
    ranks = collector.ranks
    logged = ranks.on_first(lambda: [samples[0] for samples in first_samples(directory.folder)])
    is_done = ranks.on_first(lambda: any(rows_of_step(directory.folder / FINAL_COMPLETIONS, step)))  # before a resume
    if is_done or not logged:
        return
    rows = []
    for index, sample in enumerate(logged):
        columns = {name: sample.get(name) for name in ("id", "gold")}  # the first release logged neither
        rows.append(Group(sample["prompt_ids"], prompt=sample["prompt"], columns=columns, position=index))
    try:
        groups = collector.generate(0, rows, sampling, SHOWN_SAMPLES, greedy=False)
        directory.logs.add_final_completions(step, groups)
    except Exception as error:
        if not ranks.all_raised(error):
            raise
        log.warning("The model is saved, but the report lacks its samples. %s", error)
