"""The log-prob path: a layout for the model's body, and a way to apply its head."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from rollout.batching import fill
from rollout.groups import Group
from rollout.logprobs.head import ChunkedHead, score_tokens
from rollout.logprobs.packed import Packed
from rollout.logprobs.padded import Padded
from rollout.probe import probe_groups
from sharding.launch.ranks import Ranks
from sharding.models.model import Model


class TokenScores(NamedTuple):
    logps: Tensor  # [completion tokens], group by group and completion by completion
    entropy: Tensor  # the same, with no gradient
    untempered: Tensor  # the log-probs at temperature 1, with no gradient
    router_loss: Tensor | None  # if asked for: the sum of each sequence's mixture-of-experts auxiliary loss


@dataclass(frozen=True)
class LogProbPath:
    """`single` is `padded` with one sequence in each forward pass, which leaves no padding."""

    layout: Literal["packed", "padded", "single"]
    head: ChunkedHead | None  # None: the model computes all of its logits

    def __call__(
        self,
        model: Model,
        groups: Sequence[Group],
        temperature: float = 1.0,
        router_loss: bool = False,
        sequences: int = 1,
    ) -> TokenScores:
        """To keep in step with a rank that has `sequences`, it adds idle passes, which get a gradient of zero."""
        passes = [groups] if groups else []
        if self.layout == "single":
            passes = [[replace(group, completions=[one])] for group in groups for one in group.completions]
        real = len(passes)
        if idle := max(0, (sequences if self.layout == "single" else 1) - real):
            passes += [probe_groups(model.lm)[-1:]] * idle
        options = {"output_router_logits": True} if router_loss else {}
        results = model.run(lambda lm: [self._pass(lm, part, model.device, temperature, options) for part in passes])
        tokens = sum(len(completion.ids) for group in groups for completion in group.completions)
        scores = torch.cat([scores for scores, _ in results])[:tokens]
        total = torch.stack([aux_loss for _, aux_loss in results])[:real].sum() if router_loss else None
        return TokenScores(scores[:, 0], scores[:, 1].detach(), scores[:, 2].detach(), total)

    def _pass(
        self, lm: Any, groups: Sequence[Group], device: torch.device, temperature: float, options: dict[str, bool]
    ) -> tuple[Tensor, Any]:
        inputs = Packed(groups, device) if self.layout == "packed" else Padded(groups, device)
        targets = torch.tensor([token for g in groups for c in g.completions for token in c.ids], device=device)
        if self.head:
            scores, output = self.head.score(
                lm, lambda: inputs.forward(lm, **options), inputs.predictors, targets, temperature
            )
        else:
            output = inputs.forward(lm, **options)
            scores = score_tokens(output.logits.flatten(0, 1)[inputs.predictors], targets, temperature)
        return scores, getattr(output, "aux_loss", None)

    def cost(self, groups: Sequence[Group]) -> int:
        """The tokens that `groups` take up in this layout."""
        lengths = [(len(group.prompt_ids), [len(c.ids) for c in group.completions]) for group in groups]
        if self.layout == "packed":
            return sum(prompt + sum(completions) for prompt, completions in lengths)
        rows = [prompt + completion for prompt, completions in lengths for completion in completions]
        return sum(rows) if self.layout == "single" else len(rows) * max(rows)

    def share(self, groups: Sequence[Group], ranks: Ranks, whole_groups: bool) -> list[Group]:
        """This rank's even share of the tokens. At most one group is cut between a rank and the next."""
        if whole_groups:
            return ranks.share(groups, [self.cost([group]) for group in groups])
        pairs = [(group, completion) for group in groups for completion in group.completions]
        shared = self.layout == "packed"
        costs = [len(c.ids) + len(g.prompt_ids) / (len(g.completions) if shared else 1) for g, c in pairs]
        own = groupby(ranks.share(pairs, costs), lambda pair: pair[0])
        return [replace(group, completions=[completion for _, completion in part]) for group, part in own]

    def microbatches(self, groups: Sequence[Group], budget: int, whole_groups: bool) -> list[list[Group]]:
        """Every completion once, within `budget` tokens where a sequence, or a group that stays whole, allows it."""
        pieces = list(groups)
        if not whole_groups:
            pieces = [piece for group in groups for piece in self._split(group, budget)]
        # Like lengths go together, which spares the padded layout most of its padding.
        return fill(sorted(pieces, key=lambda piece: -piece.length), self.cost, budget)

    def _split(self, group: Group, budget: int) -> list[Group]:
        parts = fill(group.completions, lambda part: self.cost([replace(group, completions=part)]), budget)
        return [replace(group, completions=part) for part in parts]
