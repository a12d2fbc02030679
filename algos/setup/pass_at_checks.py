"""Holding `--pass_at` and `--pass_reward` against the run's rewards and rows, before any weights are loaded."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from algos.base.algorithm import Algorithm
from algos.base.reward_statistics import WEIGHTED_SUM
from algos.base.sampling_algorithm import SamplingAlgorithm
from sharding import UserError

log = logging.getLogger("policy_zoo")


def check_pass_at(algorithm: Algorithm, reward_names: Sequence[str], evaluates: bool) -> None:
    """Refuse a pass@k that no reward can judge, and say what counts as right."""
    if not isinstance(algorithm, SamplingAlgorithm) or not algorithm.pass_at:
        return
    if not reward_names:
        raise UserError("--pass_at needs a reward that says which samples are right. Give --reward_funcs.")
    judge = algorithm.pass_reward
    if judge is not None and judge not in (*reward_names, WEIGHTED_SUM):
        raise UserError(
            f"--pass_reward must be one of {', '.join(reward_names)}, or {WEIGHTED_SUM} for their weighted sum, "
            f"not {judge!r}."
        )
    if not evaluates:
        log.warning("--pass_at has no effect without an evaluation. Give --eval_dataset or --eval_fraction.")
        return
    subject = "the weighted sum of the rewards" if judge == WEIGHTED_SUM else judge or reward_names[0]
    log.info("For pass@k, a sample is right if %s is at least %g.", subject, algorithm.pass_threshold)
