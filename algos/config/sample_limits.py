"""Limits on the samples that a run holds at once. They span the algorithm's flags, the shared flags and the data."""

from __future__ import annotations

from algos.base.algorithm import Algorithm
from algos.trainer.options import MAX_STEP_SAMPLES
from sharding import UserError

MAX_EVALUATION_SAMPLES = 2**24  # they are drawn in chunks, but all kept until the metrics are computed


def check_sample_counts(algorithm: Algorithm, prompts_per_step: int, held_out_rows: int) -> None:
    """Refuse a step of `prompts_per_step` rows, or an evaluation of `held_out_rows`, that has too many samples."""
    step_samples = prompts_per_step * algorithm.num_generations
    if step_samples > MAX_STEP_SAMPLES:
        raise UserError(
            f"--prompts_per_step {prompts_per_step} with --num_generations {algorithm.num_generations} is "
            f"{step_samples:,} samples in a step, over the limit of {MAX_STEP_SAMPLES:,}. Lower one of them."
        )
    per_row = getattr(algorithm, "num_generations_eval", None) or algorithm.num_generations
    if algorithm.max_completion_length and held_out_rows * per_row > MAX_EVALUATION_SAMPLES:
        raise UserError(
            f"{held_out_rows:,} held-out rows with {per_row:,} samples each are over the limit of "
            f"{MAX_EVALUATION_SAMPLES:,} for an evaluation. Lower --num_generations_eval, or hold out fewer rows."
        )
