"""How per-token log-probs are computed: a layout of the sequences, and a way to apply the LM head."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from rollout.attention_hook import ATTN_IMPLEMENTATION
from rollout.fast_path_checks import probe_groups
from rollout.groups import Group, completions_of
from rollout.logprobs.chunked_head import ChunkedHead, ScoreTokens, score_tokens
from rollout.logprobs.packed import PackedBatch, PackedKernel, by_segment
from rollout.logprobs.padded import PaddedBatch
from sharding import PreparedModel, UserError, upload


class TokenScores(NamedTuple):
    """A model's per-token results for some groups.

    The first three are flat float32 tensors of [completion tokens], group by group and completion by completion, with
    no padding. They include the tokens that a completion's `mask` leaves out of the loss.

    Attributes:
        logps: Each token's log-prob at the requested temperature. It has a gradient if gradients are enabled.
        entropy: The entropy of the distribution that predicts each token, at that temperature. It has no gradient.
        untempered: Each token's log-prob at temperature 1. It has no gradient.
        router_loss: A mixture of experts' load-balancing loss, summed over the sequences. None unless it was asked for.
    """

    logps: Tensor
    entropy: Tensor
    untempered: Tensor
    router_loss: Tensor | None


@dataclass(frozen=True)
class LogProbPath:
    """A way to compute the log-probs of completions. Call it as `path(model, groups)` to get `TokenScores`.

    `choose_logprob_path` finds the fastest one that is exact for a model. A training loop usually does not call it
    directly, but passes it to `make_microbatches` and calls `MicroBatch.score`.

    Attributes:
        layout: How sequences are batched. `packed` puts them in one row with no padding, and computes each prompt once.
            `padded` gives each completion a right-padded row with a copy of its prompt. `single` makes one forward pass
            for each sequence.
        head: What applies the LM head in chunks, to completion tokens only. With None, the model computes all logits.
        kernel: The attention kernel for the packed layout.
    """

    layout: Literal["packed", "padded", "single"]
    head: ChunkedHead | None
    kernel: PackedKernel = by_segment

    def __call__(
        self,
        model: PreparedModel,
        groups: Sequence[Group],
        temperature: float = 1.0,
        router_loss: bool = False,
        sequences: int = 1,
        details: bool = True,
    ) -> TokenScores:
        """Compute the log-probs of all completion tokens of one micro-batch.

        Args:
            model: The policy, or a reference of the same architecture.
            groups: The micro-batch. It may be empty.
            temperature: The logits are divided by it.
            router_loss: Whether to compute a mixture of experts' load-balancing loss too.
            sequences: The most sequences that any rank has in this micro-batch. A sharded model needs the same number
                of forward passes in every rank, so a rank with fewer adds dummy passes, whose gradient is zero.
            details: With False, only `logps` is valid in the result.
        """
        if self.layout == "packed" and model.lm.config._attn_implementation != ATTN_IMPLEMENTATION:
            raise UserError(  # its own attention would let one completion see another
                "This model is not set up for the packed log-prob path. Call Sharder.reference inside the policy's "
                "`with choose_logprob_path(...)` block, or choose a path for this model."
            )
        passes = self._forward_passes(groups)
        real_passes = len(passes)
        required_passes = sequences if self.layout == "single" else 1
        if real_passes < required_passes:
            dummy_pass = probe_groups(model.lm)[-1:]
            passes += [dummy_pass] * (required_passes - real_passes)

        options = {"output_router_logits": True} if router_loss else {}
        score = partial(score_tokens, temperature=temperature, details=details)

        def run_passes(lm: Any) -> list[tuple[Tensor, Any]]:
            return [self._forward(lm, pass_groups, model.device, score, options) for pass_groups in passes]

        results = model.run(run_passes)
        # The dummy passes are sliced off only after the concatenation, so that the backward pass still runs them.
        real_tokens = sum(len(completion.ids) for completion in completions_of(groups))
        scores = torch.cat([pass_scores for pass_scores, _ in results])[:real_tokens]  # [completion tokens, 3]
        total_router_loss = None
        if router_loss:
            total_router_loss = torch.stack([aux_loss for _, aux_loss in results])[:real_passes].sum()
        return TokenScores(scores[:, 0], scores[:, 1].detach(), scores[:, 2].detach(), total_router_loss)

    def gives_finite_logps(self, model: PreparedModel) -> bool:
        """Whether `model` gives finite log-probs for a few random tokens, in all ranks. Every rank calls it at once."""
        with torch.no_grad():
            logps = self(model, probe_groups(model.lm)).logps
        return not model.ranks.any(not logps.isfinite().all())

    def cost(self, groups: Sequence[Group]) -> int:
        """The number of tokens that `groups` take up in this layout, including any padding."""
        if self.layout == "packed":
            return PackedBatch.cost(groups)
        lengths = [len(group.prompt_ids) + len(completion.ids) for group in groups for completion in group.completions]
        if self.layout == "single":
            return sum(lengths)
        return len(lengths) * max(lengths)

    def _forward_passes(self, groups: Sequence[Group]) -> list[Sequence[Group]]:
        """The groups of each forward pass that one micro-batch takes."""
        if self.layout == "single":
            return [[replace(group, completions=[completion])] for group in groups for completion in group.completions]
        return [groups] if groups else []

    def _forward(
        self, lm: Any, groups: Sequence[Group], device: torch.device, score: ScoreTokens, options: dict[str, bool]
    ) -> tuple[Tensor, Any]:
        """One forward pass. Returns the scores [completion tokens, 3], and the router's loss or None."""
        batch = PackedBatch(groups, device, self.kernel) if self.layout == "packed" else PaddedBatch(groups, device)
        targets = upload([token for completion in completions_of(groups) for token in completion.ids], device)
        if self.head:
            # `single` makes many forward passes before one backward pass, and a kept chunk from each would add up.
            head = replace(self.head, keep_last_chunk=self.layout != "single")
            scores, output = head.score(lm, lambda: batch.forward(lm, **options), batch.logit_indices, targets, score)
        else:
            output = batch.forward(lm, **options)
            scores = score(output.logits.flatten(0, 1).index_select(0, batch.logit_indices), targets)
        return scores, getattr(output, "aux_loss", None)
