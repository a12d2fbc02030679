"""The difference between the sampler's and the trainer's log-probs: its metrics, its correction, and its limit.

A completion's `gap` holds that difference for each token, as the trainer's log-prob minus the sampler's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from algos.base.batch import Batch
from algos.trainer.options import ImportanceSamplingOptions
from rollout import Completion, MicroBatch, TokenScores
from sharding import Ranks, RunError, upload

_MEAN_DIFFERENCE = "sampling/sampling_logp_difference/mean"
_MAX_DIFFERENCE = "sampling/sampling_logp_difference/max"
_NEGLIGIBLE_WEIGHT = 0.1  # a token with less counts as removed from the gradient


class _Tally(NamedTuple):
    """What the metrics need of some values: small enough to gather from every rank, unlike the values."""

    size: int
    total: float
    lowest: float
    highest: float

    @classmethod
    def of(cls, values: Tensor) -> _Tally:
        lowest, highest = values.aminmax()
        return cls(values.numel(), float(values.sum(dtype=torch.float64)), float(lowest), float(highest))

    @classmethod
    def merged(cls, parts: Sequence[_Tally]) -> _Tally:
        # Python's `min` and `max` would keep or lose a NaN by its place, and so by the layout.
        sizes, totals, lowest, highest = torch.tensor(parts, dtype=torch.float64).unbind(1)
        return cls(int(sizes.sum()), float(totals.sum()), float(lowest.min()), float(highest.max()))

    @property
    def mean(self) -> float:
        return self.total / self.size


def record_gaps(microbatch: MicroBatch, scores: TokenScores) -> None:
    """Set `gap` on those samples in `microbatch` that have none yet, from the trainer's `scores`."""
    completions = microbatch.completions
    if not any(_lacks_gap(completion) for completion in completions):
        return
    sampler_logps = [
        completion.sampling_logps_array if completion.is_sampled else np.zeros(completion.length, np.float32)
        for completion in completions
    ]
    sampled = upload(np.concatenate(sampler_logps), microbatch.device, torch.float32)  # [completion tokens]
    tempered = microbatch.split(scores.logps.detach() - sampled)
    untempered = microbatch.split(scores.untempered.detach() - sampled)
    for index, completion in enumerate(completions):
        if _lacks_gap(completion):
            completion.gap = untempered[index] if completion.untempered else tempered[index]


def _lacks_gap(completion: Completion) -> bool:
    return completion.is_sampled and completion.gap is None and not completion.at_other_temperature


@dataclass(frozen=True)
class ImportanceSamplingCorrection:
    """TRL's truncated and masked importance sampling, for any algorithm.

    Attributes:
        options: Its flags.
        ranks: The run's processes.
        sampler_has_own_weights: Whether the Rollout has its own copy of the weights.
        samples_are_stale: Whether samples come from the weights of earlier steps, as with `--max_staleness`.
    """

    options: ImportanceSamplingOptions
    ranks: Ranks
    sampler_has_own_weights: bool
    samples_are_stale: bool = False

    @property
    def is_off_policy(self) -> bool:
        """Whether other weights than the trainer's may have sampled. Only then is there anything to correct."""
        return self.sampler_has_own_weights or self.samples_are_stale

    @property
    def is_on(self) -> bool:
        """Whether gradients are weighted."""
        return self.is_off_policy and self.options.vllm_importance_sampling_correction

    def apply(self, microbatch: MicroBatch, batch: Batch) -> None:
        """Give `batch` its gap and its weights. These go on the policy's gradients, so that they hold for any loss."""
        if not self.is_off_policy:
            return
        gaps = [
            torch.zeros(completion.length) if completion.gap is None else completion.gap
            for completion in microbatch.completions
        ]
        batch.sampler_gap = microbatch.pad(microbatch.concatenate(gaps)).where(batch.mask, 0.0)
        if not (self.is_on and torch.is_grad_enabled()):
            return
        weights = self._bounded(self._ratios(batch.sampler_gap))
        batch.importance_weights = weights
        batch.logps = batch.logps.clone()  # a node of its own in the graph, so that `unweighted_logps` gets no hook
        for output in (batch.logps, batch.entropy, *batch.from_logits.values()):
            if output.requires_grad:
                output.register_hook(lambda gradient: gradient * weights)

    def metrics(self, completions: Sequence[Completion]) -> dict[str, float]:
        """Metrics over the samples that all ranks have computed. `completions` are this rank's."""
        of_ranks = [tallies for tallies in self.ranks.gather(self._tallies(completions)) if tallies]
        if not of_ranks:
            return {}
        tallies = {name: _Tally.merged([of_rank[name] for of_rank in of_ranks]) for name in of_ranks[0]}
        metrics = {_MEAN_DIFFERENCE: tallies["difference"].mean, _MAX_DIFFERENCE: tallies["difference"].highest}
        if not self.is_on:
            return metrics
        return metrics | {
            "sampling/importance_sampling_ratio/min": tallies["weight"].lowest,
            "sampling/importance_sampling_ratio/mean": tallies["weight"].mean,
            "sampling/importance_sampling_ratio/max": tallies["weight"].highest,
            "sampling/frac_modified_importance_sampling_ratio": tallies["modified"].mean,
            "sampling/frac_removed_tokens": tallies["removed"].mean,
        }

    def require_small_difference(self, metrics: dict[str, float]) -> None:
        """Stop the run if samples from the present weights are too far off. Every rank has the same `metrics`."""
        limit = self.options.max_sampling_logp_difference
        difference = metrics.get(_MEAN_DIFFERENCE, 0)
        if not (limit and difference > limit):
            return
        found = f"The sampler's log-probs are {difference:.3g} from the trainer's on average"
        remedy = f"raise --max_sampling_logp_difference from {limit:g}."
        if self.sampler_has_own_weights:
            message = (
                f"{found}, so it holds stale weights or another model, and the run has stopped. Check which model it "
                f"serves. If it is quantized or known to differ, {remedy}"
            )
        else:
            message = (
                f"{found}, although both have the same weights, so the run has stopped. Try --bf16 false, "
                f"--fast_kernels false or a higher --temperature. To train on these samples all the same, {remedy}"
            )
        raise self.ranks.shared(RunError(message))

    @property
    def _mode(self) -> str:
        return str(self.options.with_default_mode(self.samples_are_stale).vllm_importance_sampling_mode)

    def _tallies(self, completions: Sequence[Completion]) -> dict[str, _Tally]:
        """Over the trained tokens of `completions`, or over their weights. It is empty if none has a gap."""
        gaps = [
            completion.gap[torch.tensor(completion.mask_array)]
            for completion in completions
            if completion.gap is not None and completion.trained_tokens
        ]
        if not gaps:
            return {}
        values = {"difference": torch.cat(gaps).abs()}
        if self.is_on:
            of_samples = [self._ratios(gap) for gap in gaps]
            ratios = torch.cat(of_samples)  # [samples] in a sequence mode, or else [tokens]
            weights = self._bounded(ratios)
            token_ratios = torch.cat([ratio.expand_as(gap) for ratio, gap in zip(of_samples, gaps, strict=True)])
            values["weight"] = weights
            values["modified"] = weights != ratios
            values["removed"] = self._bounded(token_ratios) < _NEGLIGIBLE_WEIGHT  # [tokens]
        return {name: _Tally.of(tensor) for name, tensor in values.items()}

    def _ratios(self, gap: Tensor) -> Tensor:
        """From [..., tokens], which is 0 outside the mask, to the same shape, or to [..., 1] in a sequence mode."""
        if self._mode.startswith("sequence"):
            gap = gap.sum(-1, keepdim=True)
        return gap.clamp(max=30).exp()

    def _bounded(self, ratios: Tensor) -> Tensor:
        low = self.options.vllm_importance_sampling_clip_min or 0
        high = self.options.vllm_importance_sampling_clip_max or math.inf
        clipped = ratios.clamp(low, high)
        if self._mode.endswith("truncate"):
            return clipped
        return ratios.masked_fill((ratios < low) | (ratios > high), 0.0)
