"""From groups to gradients: micro-batches, the reference's and the policy's log-probs, and the algorithm's loss."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from algos.base.algorithm import Algorithm
from algos.base.batch import Batch
from algos.config.settings import Settings
from algos.loop.gap import Gap, note_gaps
from algos.loop.reference import Reference
from algos.loop.rounds import Round, completions_of, deal, move_scores_to_host
from rollout import Completion, Group
from rollout.logprobs.path import LogProbPath, TokenScores
from sharding import Sharder
from sharding.launch.transfers import upload


@dataclass(frozen=True)
class Learner:
    """It waits for the device once in a step, after the last micro-batch, so the host can run ahead until then."""

    algorithm: Algorithm
    settings: Settings
    sharder: Sharder
    path: LogProbPath
    reference: Reference | None
    gap: Gap
    microbatch_tokens: int

    def rounds(self, groups: Sequence[Group]) -> list[Round]:
        return deal(groups, self.sharder, self.path, self.microbatch_tokens, self.algorithm.whole_groups)

    def computed(self, groups: Sequence[Group]) -> Sequence[Group]:
        """The groups without the completions that cannot add to the loss."""
        live = groups
        if not self.algorithm.whole_groups:
            live = [replace(g, completions=kept) for g in groups if (kept := list(filter(self._counts, g.completions)))]
        if self.gap.foreign and not live:  # one sample shows the gap, and adds nothing to the loss
            live = [replace(g, completions=[c]) for g in groups for c in g.completions if any(c.mask)][:1]
        return live

    def run(self, groups: Sequence[Group]) -> dict[str, float]:
        """The loss and its metrics. Unless gradients are switched off, the Sharder has its gradient afterwards."""
        totals = self.algorithm.normalizers(groups)
        live = self.computed(groups)
        rounds = self.rounds(live)
        if self.reference and self.reference.is_needed(rounds):
            with self.sharder.ranks.clock.phase("reference"):
                self.reference.score(rounds)
        shares = [share for part in rounds for share in self._round(part, totals).items()]

        completions = [completion for part in rounds for completion in part.completions]
        values = move_scores_to_host(completions, [value for _, value in shares])
        own = [(name, float(value)) for (name, _), value in zip(shares, values, strict=True)]
        metrics: dict[str, float] = defaultdict(float, loss=0.0)
        for of_rank in self.sharder.ranks.gather(own):
            for name, share in of_rank:
                metrics[name] += share
        if tokens := sum(sum(completion.mask) for completion in completions_of(live)):
            metrics["entropy"] /= tokens
        return dict(metrics) | self.gap.metrics(completions)

    @torch.no_grad()
    def measure_gap(self, groups: Sequence[Group]) -> dict[str, float]:
        """The gap's metrics alone."""
        rounds, temperature = self.rounds(groups), self.algorithm.temperature
        for part in rounds:
            scores = self.path(self.sharder.policy, part.groups, temperature, sequences=part.sequences)
            note_gaps(part, scores)
        completions = [completion for part in rounds for completion in part.completions]
        move_scores_to_host(completions)
        return self.gap.metrics(completions)

    def _counts(self, completion: Completion) -> bool:
        """Whether the completion can add to the loss. If not, it is skipped, but it is still in the totals."""
        only_by_advantage = self.algorithm.loss_scales_with_advantage and not (
            self.algorithm.beta or self.settings.router_aux_loss_coef
        )
        return any(completion.mask) and not (only_by_advantage and completion.advantage == 0)

    def _round(self, part: Round, totals: dict[str, float]) -> dict[str, Tensor]:
        """Go forward and backward through one micro-batch, and return its shares of the metrics, on the device."""
        router_loss = bool(self.settings.router_aux_loss_coef)
        scores = self.path(self.sharder.policy, part.groups, self.algorithm.temperature, router_loss, part.sequences)
        shares = self._shares(part, scores, totals) if part.groups else {"loss": scores.logps.sum()}
        if scores.router_loss is not None:  # in an idle round too, so that every rank's backward pass goes one way
            shares["aux_loss"] = scores.router_loss / (totals["sequences"] or 1)
            shares["loss"] = shares["loss"] + self.settings.router_aux_loss_coef * shares["aux_loss"]
        if torch.is_grad_enabled():
            # A loss that is not finite can have a finite gradient, which the Sharder would apply.
            poison = torch.where(shares["loss"].isfinite(), 0.0, math.nan)
            self.sharder.backward(shares["loss"] + scores.logps.sum() * poison)
        return {name: share.detach() for name, share in shares.items()}

    def _shares(self, part: Round, scores: TokenScores, totals: dict[str, float]) -> dict[str, Tensor]:
        completions = part.completions
        olds, refs = [], []
        for completion, now in zip(completions, part.by_completion(scores.logps.detach()), strict=True):
            # The first update sees the weights that sampled, so later ones need no extra pass for old log-probs.
            completion.old_logps = now if completion.old_logps is None else completion.old_logps
            olds.append(completion.old_logps)
            refs.append(completion.old_logps if completion.ref_logps is None else completion.ref_logps)
        note_gaps(part, scores)

        counted = upload([counts for c in completions for counts in c.mask], part.device, torch.bool)
        mask = part.padded(counted)
        logps = part.padded(scores.logps)
        if self.gap.corrects and logps.requires_grad:  # on the gradient, so that it holds for any algorithm's loss
            weights = self.gap.weights(part, mask)
            logps.register_hook(lambda gradient: gradient * weights)

        batch = Batch(
            logps=logps,
            old_logps=part.padded(part.joined(olds)),
            ref_logps=part.padded(part.joined(refs)),
            mask=mask,
            advantages=upload([[completion.advantage or 0.0] for completion in completions], part.device),
            totals=totals,
        )
        shares = dict(self.algorithm.loss(batch))
        shares["entropy"] = scores.entropy.where(counted, 0.0).sum()
        return shares
