"""The gap between the sampler's and the trainer's log-probs: its metrics, the weights that correct it, its limit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean

import torch
from torch import Tensor

from algos.config.settings import Settings
from algos.loop.rounds import Round
from rollout import Completion
from rollout.logprobs.path import TokenScores
from sharding import RunError
from sharding.launch.transfers import upload
from sharding.models.model import Model

MEAN = "sampling/sampling_logp_difference/mean"


def note_gaps(part: Round, scores: TokenScores) -> None:
    """Store each token's log of trainer's probability / sampler's, on those samples that do not have it yet."""
    completions = part.completions
    if not any(completion.sampling_logps and completion.gap is None for completion in completions):
        return
    sampled = upload([x for c in completions for x in c.sampling_logps or [0.0] * len(c.ids)], part.device)
    tempered, untempered = (part.by_completion(x.detach() - sampled) for x in (scores.logps, scores.untempered))
    for completion, at_temperature, at_one in zip(completions, tempered, untempered, strict=True):
        if completion.sampling_logps and completion.gap is None:
            completion.gap = at_one if completion.untempered else at_temperature


@dataclass(frozen=True)
class Gap:
    settings: Settings
    policy: Model
    foreign: bool  # the Rollout has its own copy of the weights

    @property
    def corrects(self) -> bool:
        return self.foreign and self.settings.vllm_importance_sampling_correction

    def weights(self, part: Round, mask: Tensor) -> Tensor:
        """What each token's gradient is multiplied by: [completions, tokens] as `mask` is, or [completions, 1]."""
        gaps = [torch.zeros(len(c.ids)) if c.gap is None else c.gap for c in part.completions]
        return self._bounded(self._ratios(part.padded(part.joined(gaps)).where(mask, 0.0)))

    def metrics(self, completions: Sequence[Completion]) -> dict[str, float]:
        """Over the samples that the ranks have computed, of which `completions` are this rank's."""
        own = [(c.gap.tolist(), c.mask) for c in completions if c.gap is not None and any(c.mask)]
        everyones = [(torch.tensor(gap), mask) for gap, mask in chain.from_iterable(self.policy.ranks.gather(own))]
        if not everyones:
            return {}
        sizes = torch.cat([gap[mask] for gap, mask in everyones]).abs()
        metrics = {MEAN: fmean(sizes.tolist()), "sampling/sampling_logp_difference/max": float(sizes.max())}
        if self.corrects:
            raw = torch.cat([self._ratios(gap[mask]) for gap, mask in everyones])
            bounded = self._bounded(raw)
            for name in ("min", "mean", "max"):
                metrics[f"sampling/importance_sampling_ratio/{name}"] = float(getattr(bounded, name)())
            metrics["sampling/frac_modified_importance_sampling_ratio"] = float((bounded != raw).float().mean())
        return metrics

    def require_small(self, metrics: dict[str, float]) -> None:
        """For samples that should have come from the present weights. Every rank has the same `metrics`."""
        limit = self.settings.max_sampling_logp_difference
        if not (limit and metrics.get(MEAN, 0) > limit):
            return
        found = f"The sampler's log-probs are {metrics[MEAN]:.3g} from the trainer's on average"
        remedy = f"raise --max_sampling_logp_difference from {limit:g}."
        if self.foreign:
            message = (
                f"{found}, so it holds stale weights or another model, and the run has stopped. Check which model it "
                f"serves. If it is quantized or known to differ, {remedy}"
            )
        else:
            message = (
                f"{found}, although both have the same weights, so the run has stopped. Try --bf16 false, "
                f"--fast_kernels false or a higher --temperature. To train on these samples all the same, {remedy}"
            )
        raise self.policy.ranks.shared(RunError(message))

    def _ratios(self, gap: Tensor) -> Tensor:
        """From [..., tokens], which is 0 outside the mask, to the same shape or to [..., 1] for whole sequences."""
        if self.settings.vllm_importance_sampling_mode.startswith("sequence"):
            gap = gap.sum(-1, keepdim=True)
        return gap.clamp(max=30).exp()

    def _bounded(self, ratios: Tensor) -> Tensor:
        low, high = self.settings.vllm_importance_sampling_clip_min, self.settings.vllm_importance_sampling_clip_max
        clipped = ratios.clamp(low or 0, high or math.inf)
        truncates = self.settings.vllm_importance_sampling_mode.endswith("truncate")
        return clipped if truncates else ratios * (clipped == ratios)
