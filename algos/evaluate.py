"""Evaluating a model on a data set: its mean reward, the standard error of that, and pass@k."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from algos import Batch, SamplingAlgorithm, UserError, flag
from rollout import Sampling

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(kw_only=True)
class Evaluate(SamplingAlgorithm):
    """Score the samples of a model, an adapter or a checkpoint, and train nothing."""

    trains = False
    needs_rewards = True
    redeclares = ("pass_at",)
    headline = ("reward", "completions/mean_length")

    temperature: float = flag(1.0, "Sampling temperature; 0 decodes each prompt once, greedily", minimum=0, maximum=1e6)
    pass_at: list[int] | None = flag([1], "Report pass@K for each of these K", minimum=1, maximum=2**16)

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 < self.temperature < 1e-12:
            raise UserError(f"--temperature must be at least 1e-12, or 0 to decode greedily, not {self.temperature}.")
        asked = self.num_generations_eval or self.num_generations
        if self.temperature == 0 and asked not in (1, SamplingAlgorithm.num_generations):
            warnings.warn(f"--temperature 0 gives one completion for each prompt, and not {asked}.", stacklevel=3)

    @property
    def sampling(self) -> Sampling:
        # No temperature changes the likeliest token, and the logits cannot be divided by 0.
        return replace(super().sampling, temperature=self.temperature or 1.0)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        raise UserError(f"{type(self).__name__} trains nothing, so it has no loss.")


if __name__ == "__main__":
    Evaluate.main()
