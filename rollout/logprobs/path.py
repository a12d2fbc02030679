"""The log-prob path: a layout for the model's body, and a way to apply its head."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from rollout.groups import Group
from rollout.logprobs.head import ChunkedHead, Score, score_tokens
from rollout.logprobs.packed import Kernel, Packed, by_segment
from rollout.logprobs.padded import Padded
from rollout.probe import probe_groups
from sharding.batching import fill
from sharding.launch.ranks import Ranks
from sharding.launch.transfers import upload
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
    kernel: Kernel = by_segment  # for the packed layout

    def __call__(
        self,
        model: Model,
        groups: Sequence[Group],
        temperature: float = 1.0,
        router_loss: bool = False,
        sequences: int = 1,
        details: bool = True,
    ) -> TokenScores:
        """To keep in step with a rank that has `sequences`, it adds idle passes, which get a gradient of zero.

        Without `details`, only the log-probs are of use.
        """
        passes = [groups] if groups else []
        if self.layout == "single":
            passes = [[replace(group, completions=[one])] for group in groups for one in group.completions]
        real = len(passes)
        if idle := max(0, (sequences if self.layout == "single" else 1) - real):
            passes += [probe_groups(model.lm)[-1:]] * idle
        options = {"output_router_logits": True} if router_loss else {}
        score = partial(score_tokens, temperature=temperature, details=details)
        results = model.run(lambda lm: [self._pass(lm, part, model.device, score, options) for part in passes])
        tokens = sum(len(completion.ids) for group in groups for completion in group.completions)
        scores = torch.cat([scores for scores, _ in results])[:tokens]
        total = torch.stack([aux_loss for _, aux_loss in results])[:real].sum() if router_loss else None
        return TokenScores(scores[:, 0], scores[:, 1].detach(), scores[:, 2].detach(), total)

    def _pass(
        self, lm: Any, groups: Sequence[Group], device: torch.device, score: Score, options: dict[str, bool]
    ) -> tuple[Tensor, Any]:
        inputs = Packed(groups, device, self.kernel) if self.layout == "packed" else Padded(groups, device)
        targets = upload([token for g in groups for c in g.completions for token in c.ids], device)
        if self.head:
            head = replace(self.head, keeps_last=self.layout != "single")  # which has many passes to one backward
            scores, output = head.score(lm, lambda: inputs.forward(lm, **options), inputs.predictors, targets, score)
        else:
            output = inputs.forward(lm, **options)
            scores = score(output.logits.flatten(0, 1).index_select(0, inputs.predictors), targets)
        return scores, getattr(output, "aux_loss", None)

    def cost(self, groups: Sequence[Group]) -> int:
        """The tokens that `groups` take up in this layout."""
        if self.layout == "packed":
            return Packed.cost(groups)
        rows = [len(group.prompt_ids) + len(c.ids) for group in groups for c in group.completions]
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

    def microbatches(
        self, groups: Sequence[Group], budget: int, whole_groups: bool, enough: int | None = None
    ) -> list[list[Group]]:
        """Every completion once, within `budget` tokens where a sequence, or a group that stays whole, allows it.

        One grows past `enough` tokens only where that spares a good part of the work.
        """

        def cost(batch: list[Group]) -> int:
            together = self.cost(batch)
            if enough and together > enough and together > 0.8 * sum(self.cost([piece]) for piece in batch):
                return budget + 1
            return together

        pieces = list(groups)
        if not whole_groups:
            pieces = [piece for group in groups for piece in self._split(group, budget)]
        # Like lengths go together, which spares the padded layout most of its padding.
        return fill(sorted(pieces, key=lambda piece: -piece.length), cost, budget)

    def _split(self, group: Group, budget: int) -> list[Group]:
        if len(group.prompt_ids) >= budget:  # no piece can fit, and each would compute that prompt again
            budget = len(group.prompt_ids) + budget // 4
        parts = fill(group.completions, lambda part: self.cost([replace(group, completions=part)]), budget)
        return [replace(group, completions=part) for part in parts]
