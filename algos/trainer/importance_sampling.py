"""The difference between the sampler's and the trainer's log-probs: its metrics, its correction, and its limit.

A completion's `gap` holds that difference for each token, as the trainer's log-prob minus the sampler's.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean

import torch
from torch import Tensor

from algos.base.batch import Batch
from algos.trainer.options import ImportanceSamplingOptions
from rollout import Completion, MicroBatch, TokenScores
from sharding import Ranks, RunError, upload

_MEAN_DIFFERENCE = "sampling/sampling_logp_difference/mean"
_MAX_DIFFERENCE = "sampling/sampling_logp_difference/max"


def record_gaps(microbatch: MicroBatch, scores: TokenScores) -> None:
    """Set `gap` on those samples in `microbatch` that have none yet, from the trainer's `scores`."""
    completions = microbatch.completions
    if not any(_lacks_gap(completion) for completion in completions):
        return
    sampler_logps = []
    for completion in completions:
        sampler_logps += completion.sampling_logps or [0.0] * len(completion.ids)
    sampled = upload(sampler_logps, microbatch.device)  # [completion tokens]
    tempered = microbatch.split(scores.logps.detach() - sampled)
    untempered = microbatch.split(scores.untempered.detach() - sampled)
    for index, completion in enumerate(completions):
        if _lacks_gap(completion):
            completion.gap = untempered[index] if completion.untempered else tempered[index]


def _lacks_gap(completion: Completion) -> bool:
    return bool(completion.sampling_logps) and completion.gap is None and not completion.at_other_temperature


@dataclass(frozen=True)
class ImportanceSamplingCorrection:
    """TRL's truncated and masked importance sampling, for any algorithm.

    Attributes:
        options: Its flags.
        ranks: The run's processes.
        sampler_has_own_weights: Whether the Rollout has its own copy of the weights. Only then is there a correction.
    """

    options: ImportanceSamplingOptions
    ranks: Ranks
    sampler_has_own_weights: bool

    @property
    def is_on(self) -> bool:
        """Whether gradients are weighted."""
        return self.sampler_has_own_weights and self.options.vllm_importance_sampling_correction

    def apply(self, microbatch: MicroBatch, batch: Batch) -> None:
        """Give `batch` its gap and its weights. These go on the policy's gradients, so that they hold for any loss."""
        if not self.sampler_has_own_weights:
            return
        gaps = [
            torch.zeros(len(completion.ids)) if completion.gap is None else completion.gap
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
        own = [(c.gap.tolist(), c.mask) for c in completions if c.gap is not None and any(c.mask)]
        gaps = [torch.tensor(gap)[mask] for gap, mask in chain.from_iterable(self.ranks.gather(own))]
        if not gaps:
            return {}
        differences = torch.cat(gaps).abs()
        metrics = {_MEAN_DIFFERENCE: fmean(differences.tolist()), _MAX_DIFFERENCE: float(differences.max())}
        if not self.is_on:
            return metrics
        ratios = torch.cat([self._ratios(gap) for gap in gaps])
        bounded = self._bounded(ratios)
        return metrics | {
            "sampling/importance_sampling_ratio/min": float(bounded.min()),
            "sampling/importance_sampling_ratio/mean": float(bounded.mean()),
            "sampling/importance_sampling_ratio/max": float(bounded.max()),
            "sampling/frac_modified_importance_sampling_ratio": float((bounded != ratios).float().mean()),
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

    def _ratios(self, gap: Tensor) -> Tensor:
        """From [..., tokens], which is 0 outside the mask, to the same shape, or to [..., 1] in a sequence mode."""
        if self.options.vllm_importance_sampling_mode.startswith("sequence"):
            gap = gap.sum(-1, keepdim=True)
        return gap.clamp(max=30).exp()

    def _bounded(self, ratios: Tensor) -> Tensor:
        low = self.options.vllm_importance_sampling_clip_min or 0
        high = self.options.vllm_importance_sampling_clip_max or math.inf
        clipped = ratios.clamp(low, high)
        if self.options.vllm_importance_sampling_mode.endswith("truncate"):
            return clipped
        return ratios.masked_fill((ratios < low) | (ratios > high), 0.0)
