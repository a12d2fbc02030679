"""Evaluating the policy on the held-out rows."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from algos.base.algorithm import Algorithm
from algos.data.row_stream import RowStream
from algos.trainer.collector import Collector
from algos.trainer.learner import Learner
from algos.trainer.options import EvaluationOptions
from algos.trainer.step_context import EvaluationSizes, StepContext
from algos.trainer.step_schedule import Schedule
from rewards import TrainingProgress
from rollout import Group

log = logging.getLogger("policy_zoo")


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    """Says when an evaluation is due, and runs it.

    The algorithm's `evaluate` is called once with all rows, so its metrics are exact over the whole set. The work that
    it asks for is done in chunks, which bounds the sampler's memory. A reward gets no more completions at a time
    than in a training step, so a time limit or a rate limit that suits training suits evaluation too.

    Attributes:
        options: The evaluation flags.
        algorithm: Its `evaluate` gives the metrics.
        rows: The held-out rows. With none, no evaluation is ever due.
        collector: What samples and scores.
        learner: What computes the loss.
        schedule: The run's length.
        logging_steps: The interval of `--eval_strategy steps` without `--eval_steps`, as in TRL.
    """

    options: EvaluationOptions
    algorithm: Algorithm
    rows: Sequence[Group]
    collector: Collector
    learner: Learner
    schedule: Schedule
    logging_steps: int

    def is_due(self, step: int) -> bool:
        """Whether to evaluate after `step`. Step 0 is before training."""
        options = self.options
        if not self.rows or options.eval_strategy == "no":
            return False
        if step == 0:
            return options.eval_on_start
        intervals = {
            "auto": options.eval_steps or self.schedule.steps,
            "steps": options.eval_steps or self.logging_steps,
            "epoch": self.schedule.steps_per_epoch,
        }
        return step % intervals[options.eval_strategy] == 0 or step == self.schedule.steps

    @torch.no_grad()
    def run(self, progress: TrainingProgress) -> dict[str, float]:
        """The metrics of the policy as it is now, without their `eval_` prefix."""
        started = time.perf_counter()
        stream = RowStream(self.rows, self.collector.seed, shuffle=False)
        sizes = evaluation_sizes(self.options, self.schedule, self.algorithm, self.collector.ranks.size)
        step = StepContext(0, stream, len(self.rows), self.collector, self.learner, progress, sizes)
        has_rewards = bool(self.collector.scorer.names)
        metrics = evaluation_metrics(self.algorithm, step, has_rewards, f"Step {progress.global_step}: ")
        return metrics | {"runtime": time.perf_counter() - started}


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
    if step.sampled_rows:
        metrics = metrics | {"rows": step.sampled_rows}
    if step.sampled_rows and has_rewards:
        metrics["unscored_rows"] = step.unscored_rows
    return step.reward_metrics | metrics | step.metrics
