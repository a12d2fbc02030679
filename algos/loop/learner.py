"""From groups to gradients: micro-batches, the reference's and the policy's log-probs, and the algorithm's loss."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from algos.base.algorithm import Algorithm
from algos.base.batch import Batch
from algos.config.settings import Settings
from rollout import Completion, Group
from rollout.logprobs.path import LogProbPath
from sharding import Sharder


def _completions(groups: Sequence[Group]) -> list[Completion]:
    return [completion for group in groups for completion in group.completions]


def _by_completion(values: Tensor, groups: Sequence[Group]) -> tuple[Tensor, ...]:
    return values.split([len(completion.ids) for completion in _completions(groups)])


class Learner:
    def __init__(self, algorithm: Algorithm, settings: Settings, sharder: Sharder, path: LogProbPath) -> None:
        self.algorithm = algorithm
        self.sharder = sharder
        self.path = path
        self.budget = settings.max_tokens_per_microbatch
        self.router_weight = settings.router_aux_loss_coef
        self.reference = sharder.reference() if algorithm.needs_reference else None

    def microbatches(self, groups: Sequence[Group]) -> list[list[Group]]:
        return self.path.microbatches(groups, self.budget, self.algorithm.whole_groups)

    def precompute_reference(self, microbatches: Iterable[list[Group]]) -> None:
        """Store the reference's log-probs on these groups' completions, and free the reference."""
        for groups in microbatches:
            for completion, logps in zip(_completions(groups), self._reference_logps(groups), strict=True):
                completion.ref_logps = logps
        self.reference = None

    def run(self, groups: Sequence[Group]) -> dict[str, float]:
        """The loss and its metrics. Unless gradients are switched off, the Sharder has its gradient afterwards."""
        totals = self.algorithm.normalizers(groups)
        live = groups
        if not self.algorithm.whole_groups:
            live = [replace(g, completions=kept) for g in groups if (kept := list(filter(self._counts, g.completions)))]

        def work(share: Sequence[list[Group]]) -> list[dict[str, float]]:
            return [self._microbatch(part, totals) for part in share]

        metrics: dict[str, float] = defaultdict(float, loss=0.0)
        for shares in self.sharder.spread(work, self.microbatches(live)):
            for name, share in shares.items():
                metrics[name] += share
        if tokens := sum(sum(completion.mask) for completion in _completions(live)):
            metrics["entropy"] /= tokens
        return dict(metrics)

    def _counts(self, completion: Completion) -> bool:
        """Whether the completion can add to the loss. If not, it is skipped, but it is still in the totals."""
        only_by_advantage = self.algorithm.loss_scales_with_advantage and not (
            self.algorithm.beta or self.router_weight
        )
        return any(completion.mask) and not (only_by_advantage and completion.advantage == 0)

    @torch.no_grad()
    def _reference_logps(self, groups: list[Group]) -> Sequence[Tensor | None]:
        stored = [completion.ref_logps for completion in _completions(groups)]
        if self.reference is None or all(logps is not None for logps in stored):
            return stored
        return _by_completion(self.path(self.reference, groups, self.algorithm.temperature).logps.cpu(), groups)

    def _microbatch(self, groups: list[Group], totals: dict[str, float]) -> dict[str, float]:
        completions, device = _completions(groups), self.sharder.device
        reference = self._reference_logps(groups)
        scores = self.path(self.sharder.policy, groups, self.algorithm.temperature, bool(self.router_weight))
        olds, refs = [], []
        for completion, now, ref in zip(
            completions, _by_completion(scores.logps.detach().cpu(), groups), reference, strict=True
        ):
            # The first update sees the weights that sampled, so later ones need no extra pass for old log-probs.
            completion.old_logps = now if completion.old_logps is None else completion.old_logps
            completion.ref_logps = ref
            olds.append(completion.old_logps)
            refs.append(completion.old_logps if ref is None else ref)

        def padded(rows: Iterable[Tensor]) -> Tensor:  # [completions, tokens]
            return pad_sequence(list(rows), batch_first=True).to(device)

        batch = Batch(
            logps=padded(_by_completion(scores.logps, groups)),
            old_logps=padded(olds),
            ref_logps=padded(refs),
            mask=padded(torch.tensor(completion.mask, dtype=torch.bool) for completion in completions),
            advantages=torch.tensor([[completion.advantage or 0.0] for completion in completions], device=device),
            totals=totals,
        )
        shares = dict(self.algorithm.loss(batch))
        if scores.router_loss is not None:
            shares["aux_loss"] = scores.router_loss / batch.totals["sequences"]
            shares["loss"] = shares["loss"] + self.router_weight * shares["aux_loss"]
        if torch.is_grad_enabled():
            self.sharder.backward(shares["loss"])
        shares["entropy"] = padded(_by_completion(scores.entropy, groups))[batch.mask].sum()
        return {name: float(share.detach()) for name, share in shares.items()}
