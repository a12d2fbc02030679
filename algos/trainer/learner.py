"""From groups to gradients: micro-batches, the reference's and the policy's log-probs, the loss, and backward."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from algos.base.algorithm import Algorithm
from algos.base.batch import Batch
from algos.trainer.host_scores import move_scores_to_host
from algos.trainer.importance_sampling import ImportanceSamplingCorrection, record_gaps
from algos.trainer.reference import Reference
from rollout import Completion, Group, LogProbPath, MicroBatch, TokenScores, completions_of, make_microbatches
from sharding import Sharder, upload


def in_chunks(groups: Sequence[Group], size: int | None) -> list[Sequence[Group]]:
    """Consecutive runs of at most `size` groups. There is always at least one, and with None just one."""
    if size is None or not groups:
        return [groups]
    return [groups[start : start + size] for start in range(0, len(groups), size)]


@dataclass(frozen=True, kw_only=True)
class Learner:
    """The forward and backward passes of a step.

    It waits for the device once in a step, after the last micro-batch, so the host can run ahead until then.

    Attributes:
        algorithm: It gives the loss.
        sharder: It holds the policy, and gets the gradient.
        path: How log-probs are computed.
        reference: None if the algorithm needs none.
        correction: Importance sampling, for a sampler with its own weights.
        microbatch_tokens: The most tokens in a micro-batch.
        router_aux_loss_coef: The weight of a mixture of experts' load-balancing loss.
    """

    algorithm: Algorithm
    sharder: Sharder
    path: LogProbPath
    reference: Reference | None
    correction: ImportanceSamplingCorrection
    microbatch_tokens: int
    router_aux_loss_coef: float

    def run(self, groups: Sequence[Group], chunk_rows: int | None = None) -> dict[str, float]:
        """The loss and its metrics on `groups`. Unless gradients are off, the Sharder has the gradient afterwards.

        With `chunk_rows`, the device holds the per-token values of only so many groups at a time.
        """
        totals = self.algorithm.normalizers(groups)
        computed = self.without_skipped(groups)
        metrics: dict[str, float] = defaultdict(float, loss=0.0)
        own_completions = []
        for chunk in in_chunks(computed, chunk_rows):
            microbatches = self.microbatches(chunk)
            own_shares = self._run_microbatches(microbatches, totals)
            for of_rank in self.sharder.ranks.gather(own_shares):
                for name, share in of_rank:
                    metrics[name] += share
            own_completions += completions_of(microbatches)

        tokens = sum(sum(completion.mask) for completion in completions_of(computed))
        if tokens:
            metrics["entropy"] /= tokens
        return dict(metrics) | self.correction.metrics(own_completions)

    def microbatches(self, groups: Sequence[Group]) -> list[MicroBatch]:
        """This rank's share of `groups`."""
        return make_microbatches(groups, self.sharder, self.path, self.microbatch_tokens, self.algorithm.whole_groups)

    def without_skipped(self, groups: Sequence[Group]) -> Sequence[Group]:
        """The `groups` without the completions that cannot add to the loss. Those still count in the normalizers."""
        if self.algorithm.whole_groups:
            return groups
        kept_groups = []
        for group in groups:
            kept = [completion for completion in group.completions if self._adds_to_loss(completion)]
            if kept:
                kept_groups.append(replace(group, completions=kept))
        if not kept_groups and self.correction.sampler_has_own_weights:
            return _first_unmasked_sample(groups)  # it adds nothing, but shows whether the sampler's weights are stale
        return kept_groups

    @torch.no_grad()
    def check_sampler(self, probe: Group) -> None:
        """Stop the run unless the samples in `probe` have the log-probs that the policy gives them."""
        microbatches = self.microbatches([probe])
        for microbatch in microbatches:
            record_gaps(microbatch, microbatch.score(self.sharder.policy, self.algorithm.temperature))
        completions = completions_of(microbatches)
        move_scores_to_host(completions)
        self.correction.require_small_difference(self.correction.metrics(completions))

    def _adds_to_loss(self, completion: Completion) -> bool:
        if not any(completion.mask):
            return False
        has_other_terms = self.algorithm.beta or self.router_aux_loss_coef
        if self.algorithm.loss_scales_with_advantage and not has_other_terms:
            return completion.advantage != 0
        return True

    def _run_microbatches(self, microbatches: list[MicroBatch], totals: dict[str, float]) -> list[tuple[str, float]]:
        """Returns each micro-batch's share of each metric."""
        if self.reference and self.reference.is_needed(microbatches):
            with self.sharder.ranks.clock.phase("reference"):
                self.reference.score(microbatches)
        names = []
        on_device: list[Tensor] = []
        for microbatch in self.sharder.ranks.signals.checking(microbatches, self.sharder.lockstep):
            shares = self._forward_backward(microbatch, totals)
            names += list(shares)
            on_device += shares.values()
        on_host = move_scores_to_host(completions_of(microbatches), on_device)
        return [(name, float(share)) for name, share in zip(names, on_host, strict=True)]

    def _forward_backward(self, microbatch: MicroBatch, totals: dict[str, float]) -> dict[str, Tensor]:
        """Returns the micro-batch's shares of the metrics, on the device."""
        router_loss = bool(self.router_aux_loss_coef)
        scores = microbatch.score(self.sharder.policy, self.algorithm.temperature, router_loss)
        is_padding = not microbatch.groups  # it only keeps this rank in step with the others
        shares = {"loss": scores.logps.sum()} if is_padding else self._loss(microbatch, scores, totals)
        if scores.router_loss is not None:  # for padding too, so that every rank's backward pass takes one route
            shares["aux_loss"] = scores.router_loss / (totals["sequences"] or 1)
            shares["loss"] = shares["loss"] + self.router_aux_loss_coef * shares["aux_loss"]
        if torch.is_grad_enabled():
            # A loss that is not finite can have a finite gradient, which the Sharder would apply.
            nan_if_bad = torch.where(shares["loss"].isfinite(), 0.0, math.nan)
            self.sharder.backward(shares["loss"] + scores.logps.sum() * nan_if_bad)
        return {name: share.detach() for name, share in shares.items()}

    def _loss(self, microbatch: MicroBatch, scores: TokenScores, totals: dict[str, float]) -> dict[str, Tensor]:
        completions = microbatch.completions
        old_logps = []
        ref_logps = []
        for completion, present in zip(completions, microbatch.split(scores.logps.detach()), strict=True):
            # The first update sees the weights that sampled, so old log-probs need no pass of their own.
            if completion.old_logps is None:
                completion.old_logps = present
            old_logps.append(completion.old_logps)
            ref_logps.append(completion.old_logps if completion.ref_logps is None else completion.ref_logps)
        record_gaps(microbatch, scores)

        mask_values = [counts for completion in completions for counts in completion.mask]
        flat_mask = upload(mask_values, microbatch.device, torch.bool)  # [completion tokens]
        mask = microbatch.pad(flat_mask)  # [completions, tokens]
        logps = microbatch.pad(scores.logps)
        if self.correction.is_on and logps.requires_grad:  # on the gradient, so that it holds for any algorithm's loss
            weights = self.correction.weights(microbatch, mask)
            logps.register_hook(lambda gradient: gradient * weights)

        batch = Batch(
            logps=logps,
            old_logps=microbatch.pad(microbatch.concatenate(old_logps)),
            ref_logps=microbatch.pad(microbatch.concatenate(ref_logps)),
            mask=mask,
            advantages=upload([[completion.advantage or 0.0] for completion in completions], microbatch.device),
            totals=totals,
        )
        shares = dict(self.algorithm.loss(batch))
        shares["entropy"] = scores.entropy.where(flat_mask, 0.0).sum()
        return shares


def _first_unmasked_sample(groups: Sequence[Group]) -> list[Group]:
    for group in groups:
        for completion in group.completions:
            if any(completion.mask):
                return [replace(group, completions=[completion])]
    return []
