"""Evaluating the policy on the held-out rows."""

from __future__ import annotations

import logging
import time
import zlib
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from algos.base.algorithm import Algorithm
from algos.base.reward_statistics import means_by_reward
from algos.data.row_stream import RowStream
from algos.data.splits import by_set
from algos.data.tokenized_dataset import TokenizedDataset
from algos.outputs.checkpoints.flag_changes import EPISODE_FLAGS
from algos.outputs.held_out_sets import metric_prefix
from algos.outputs.jsonl_logs import samples_of
from algos.outputs.run_directory import RunDirectory
from algos.trainer.collector import Collector
from algos.trainer.learner import Learner
from algos.trainer.options import EvaluationOptions
from algos.trainer.recording_step import RecordingStep
from algos.trainer.step_context import EvaluationSizes, StepContext
from algos.trainer.step_schedule import Schedule
from rewards import TrainingProgress
from rollout import Group

log = logging.getLogger("policy_zoo")


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    """Runs an evaluation.

    The algorithm's `evaluate` is called once with all rows of a set, so its metrics are exact over that set. The work
    that it asks for is done in chunks, which bounds the sampler's memory. A reward gets no more completions at a time
    than in a training step, so a time limit or a rate limit that suits training suits evaluation too.

    Attributes:
        options: The evaluation flags.
        algorithm: Its `evaluate` gives the metrics.
        rows: The held-out rows. With none, no evaluation is ever due.
        set_sizes: If those rows are of named sets, the number of rows in each.
        directory: Its logs get the samples and their scores.
        collector: What samples and scores.
        learner: What computes the loss.
        schedule: The run's length.
    """

    options: EvaluationOptions
    algorithm: Algorithm
    rows: TokenizedDataset
    set_sizes: Mapping[str, int]
    directory: RunDirectory
    collector: Collector
    learner: Learner
    schedule: Schedule

    @torch.no_grad()
    def run(self, progress: TrainingProgress) -> dict[str, float]:
        """The metrics of the policy as it is now, without their `eval_` prefix. A named set's start with its name."""
        started = time.perf_counter()
        metrics: dict[str, float] = {}
        for set_name, rows in by_set(self.rows, self.set_sizes).items():
            of_set = self._run_set(set_name, rows, progress)
            metrics |= {metric_prefix(set_name) + name: value for name, value in of_set.items()}
        return metrics | {"runtime": time.perf_counter() - started}

    def _run_set(self, set_name: str, rows: Sequence[Group], progress: TrainingProgress) -> dict[str, float]:
        started = time.perf_counter()
        stream = RowStream(rows, self.collector.seed, shuffle=False)
        sizes = evaluation_sizes(self.options, self.schedule, self.algorithm, self.collector.ranks.size)
        step = RecordingStep(0, stream, len(rows), self.collector, self.learner, progress, sizes)
        has_rewards = bool(self.collector.scorer.names)
        metrics = evaluation_metrics(self.algorithm, step, has_rewards, f"Step {progress.global_step}: ")

        if step.sampled and self.directory.options.log_completions:
            self.directory.logs.add_eval_completions(progress.global_step, set_name, step.sampled)
        self.directory.logs.add_eval_scores({"step": progress.global_step, "set": set_name} | self._scores(step, rows))
        return metrics | {"runtime": time.perf_counter() - started}

    def _scores(self, step: RecordingStep, rows: Sequence[Group]) -> dict[str, Any]:
        """Each prompt's scores, and what they depend on besides the policy, which a resume may have changed."""
        if not step.sampled:
            tokens = (ids for row in rows for ids in [row.prompt_ids, *(answer.ids for answer in row.completions)])
            return {"checksum": _checksum(tokens), "settings": {}, "scores": {}}
        sampling, count, _ = step.asked[0]
        means = means_by_reward([samples_of(group) for group in step.sampled])
        prompts = [group.prompt_ids for group in step.sampled]
        episode_settings = {}
        if any(sample.episode for group in step.sampled for sample in samples_of(group)):
            prompts = [row.prompt_ids for row in rows]  # a group's has first observations, which may be random
            episode_settings = {name: self.directory.config.values.get(name) for name in EPISODE_FLAGS}
        return {
            "checksum": _checksum(prompts),
            "settings": {
                **vars(sampling),
                "temperature": sampling.temperature if count else 0,
                "max_completion_length": self.collector.max_completion_length,
                "reward_weights": step.reward_weights,
                **episode_settings,
            },
            # A prompt's index, and the sum and the number of its scores.
            "scores": {name: [[index, *sums] for index, sums in mean.clusters.items()] for name, mean in means.items()},
        }


def _checksum(sequences: Iterable[Sequence[int]]) -> str:
    checksum = 0
    for ids in sequences:
        checksum = zlib.crc32(array("q", ids), checksum)
    return f"{checksum:08x}"


def evaluation_sizes(
    options: EvaluationOptions, schedule: Schedule, algorithm: Algorithm, world_size: int
) -> EvaluationSizes:
    """Chunks as `options` say, and no more completions for a reward at a time than a training step has."""
    return EvaluationSizes(
        chunk_rows=options.chunk_rows(world_size),
        scored_completions=schedule.prompts_per_step * algorithm.num_generations,
    )


def evaluation_metrics(
    algorithm: Algorithm, step: StepContext, has_rewards: bool, warning_prefix: str = ""
) -> dict[str, float]:
    """Call the `evaluate` of `algorithm` on `step`, and add what the rewards and the step have counted.

    Unless the run `has_rewards`, no row counts as unscored.
    """
    metrics = algorithm.evaluate(step)
    if not step.sampled_finite:
        log.warning("%sNaN or inf in the logits ended some of the evaluation's samples.", warning_prefix)
    metrics = metrics | {"rows": metrics.get("rows", len(step.rows))}
    if step.sampled_rows:
        metrics["rows"] = step.sampled_rows
    if step.sampled_rows and has_rewards:
        metrics["unscored_rows"] = step.unscored_rows
    return step.reward_metrics | metrics | step.metrics
