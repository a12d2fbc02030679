"""From groups to gradients: micro-batches, the reference's and the policy's log-probs, and the algorithm's loss."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from algos.base.algorithm import Algorithm
from algos.base.batch import Batch
from algos.config.settings import Settings
from algos.loop.gap import Gap, note_gaps
from algos.loop.reference import Reference
from algos.loop.rounds import Round, completions_of, deal
from rollout import Completion, Group
from rollout.logprobs.path import LogProbPath, TokenScores
from sharding import Sharder


@dataclass(frozen=True)
class Learner:
    algorithm: Algorithm
    settings: Settings
    sharder: Sharder
    path: LogProbPath
    reference: Reference | None
    gap: Gap

    def rounds(self, groups: Sequence[Group]) -> list[Round]:
        return deal(
            groups, self.sharder, self.path, self.settings.max_tokens_per_microbatch, self.algorithm.whole_groups
        )

    def run(self, groups: Sequence[Group]) -> dict[str, float]:
        """The loss and its metrics. Unless gradients are switched off, the Sharder has its gradient afterwards."""
        totals = self.algorithm.normalizers(groups)
        live = groups
        if not self.algorithm.whole_groups:
            live = [replace(g, completions=kept) for g in groups if (kept := list(filter(self._counts, g.completions)))]
        if self.gap.foreign and not live:  # one sample shows the gap, and adds nothing to the loss
            live = [replace(g, completions=[c]) for g in groups for c in g.completions if any(c.mask)][:1]

        rounds = self.rounds(live)
        if self.reference and self.reference.is_needed(rounds):
            with self.sharder.ranks.clock.phase("reference"):
                for part in rounds:
                    self.reference.score(part)
        metrics: dict[str, float] = defaultdict(float, loss=0.0)
        for of_rank in self.sharder.ranks.gather([self._round(part, totals) for part in rounds]):
            for shares in of_rank:
                for name, share in shares.items():
                    metrics[name] += share
        if tokens := sum(sum(completion.mask) for completion in completions_of(live)):
            metrics["entropy"] /= tokens
        return dict(metrics) | self.gap.metrics([c for part in rounds for c in part.completions])

    @torch.no_grad()
    def measure_gap(self, groups: Sequence[Group]) -> dict[str, float]:
        """The gap's metrics alone."""
        rounds, temperature = self.rounds(groups), self.algorithm.temperature
        for part in rounds:
            scores = self.path(self.sharder.policy, part.groups, temperature, sequences=part.sequences)
            note_gaps(part.completions, scores)
        return self.gap.metrics([c for part in rounds for c in part.completions])

    def _counts(self, completion: Completion) -> bool:
        """Whether the completion can add to the loss. If not, it is skipped, but it is still in the totals."""
        only_by_advantage = self.algorithm.loss_scales_with_advantage and not (
            self.algorithm.beta or self.settings.router_aux_loss_coef
        )
        return any(completion.mask) and not (only_by_advantage and completion.advantage == 0)

    def _round(self, part: Round, totals: dict[str, float]) -> dict[str, float]:
        router_loss = bool(self.settings.router_aux_loss_coef)
        scores = self.path(self.sharder.policy, part.groups, self.algorithm.temperature, router_loss, part.sequences)
        shares = self._shares(part, scores, totals) if part.groups else {"loss": scores.logps.sum()}
        if scores.router_loss is not None:  # in an idle round too, so that every rank's backward pass goes one way
            shares["aux_loss"] = scores.router_loss / (totals["sequences"] or 1)
            shares["loss"] = shares["loss"] + self.settings.router_aux_loss_coef * shares["aux_loss"]
        metrics = {name: float(share.detach()) for name, share in shares.items()}
        if not math.isfinite(metrics["loss"]):  # its gradient can be finite, and the Sharder would apply that
            shares["loss"] = shares["loss"] + scores.logps.sum() * math.nan
        if torch.is_grad_enabled():
            self.sharder.backward(shares["loss"])
        return metrics

    def _shares(self, part: Round, scores: TokenScores, totals: dict[str, float]) -> dict[str, Tensor]:
        completions, device = part.completions, self.sharder.ranks.device
        olds, refs = [], []
        for completion, now in zip(completions, part.by_completion(scores.logps.detach().cpu()), strict=True):
            # The first update sees the weights that sampled, so later ones need no extra pass for old log-probs.
            completion.old_logps = now if completion.old_logps is None else completion.old_logps
            olds.append(completion.old_logps)
            refs.append(completion.old_logps if completion.ref_logps is None else completion.ref_logps)

        def padded(rows: Iterable[Tensor]) -> Tensor:  # [completions, tokens]
            return pad_sequence(list(rows), batch_first=True).to(device)

        note_gaps(completions, scores)
        logps = padded(part.by_completion(scores.logps))
        if self.gap.corrects and logps.requires_grad:  # on the gradient, so that it holds for any algorithm's loss
            weights = padded(map(self.gap.weights, completions))
            logps.register_hook(lambda gradient: gradient * weights)

        batch = Batch(
            logps=logps,
            old_logps=padded(olds),
            ref_logps=padded(refs),
            mask=padded(torch.tensor(completion.mask, dtype=torch.bool) for completion in completions),
            advantages=torch.tensor([[completion.advantage or 0.0] for completion in completions], device=device),
            totals=totals,
        )
        shares = dict(self.algorithm.loss(batch))
        shares["entropy"] = padded(part.by_completion(scores.entropy))[batch.mask].sum()
        return shares
