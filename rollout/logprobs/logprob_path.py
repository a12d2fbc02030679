"""How per-token log-probs are computed: a layout of the sequences, and a way to apply the LM head."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from rollout.attention_hook import ATTN_IMPLEMENTATION
from rollout.fast_path_checks import probe_groups
from rollout.groups import Completion, Group
from rollout.logprobs.chunked_head import ChunkedHead, ScoreTokens, score_tokens
from rollout.logprobs.logits_request import DeferredLogits, LogitsRequest, RequestedScores
from rollout.logprobs.packed import PackedBatch, PackedKernel, by_segment
from rollout.logprobs.padded import PaddedBatch
from rollout.logprobs.pass_inputs import PassInputs
from rollout.logprobs.prompt_cache import PromptCache
from rollout.logprobs.scalar_head import ScalarHead, scalar_outputs
from rollout.logprobs.scored_tokens import ScoredTokens
from sharding import PreparedModel, SequenceParallelGroup, UserError

_REQUEST_CHUNK_DIVISOR = 8  # autograd keeps about so many tensors of a chunk's size, where `score_tokens` keeps one


class TokenScores(NamedTuple):
    """A model's per-token results for some groups.

    The first three are flat float32 tensors of [completion tokens], group by group and completion by completion, with
    no padding. They include the tokens that a completion's `mask` leaves out of the loss. In an episode, those
    tokens skip the LM head, and all of their values are 0, unless its mask is empty.

    Attributes:
        logps: Each token's log-prob at the requested temperature. It has a gradient if gradients are enabled. For a
            model with a scalar head, it is that head's output, and the next two are NaN.
        entropy: The entropy of the distribution that predicts each token, at that temperature. It has no gradient,
            unless that was requested.
        untempered: Each token's log-prob at temperature 1. It has no gradient.
        router_loss: A mixture of experts' load-balancing loss, summed over the sequences. None unless it was asked for.
        from_logits: The values of `LogitsRequest.reduce`, each [completion tokens].
    """

    logps: Tensor
    entropy: Tensor
    untempered: Tensor
    router_loss: Tensor | None
    from_logits: Mapping[str, Tensor] = {}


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
            For a critic or a reward model, it is what reads the scalar head.
        kernel: The attention kernel for the packed layout.
        score_kernel: What turns logits into log-probs and entropies. It has the signature of `score_tokens`.
        keeps_prompts: Whether a prompt's keys and values can be kept from one pass for others. It needs `packed`.
        sequence_group: The ranks that each compute a slice of a `packed` row, or None. All of them get all scores.
    """

    layout: Literal["packed", "padded", "single"]
    head: ChunkedHead | ScalarHead | None
    kernel: PackedKernel = by_segment
    score_kernel: Callable[[Tensor, Tensor, float, bool], Tensor] = score_tokens
    keeps_prompts: bool = False
    sequence_group: SequenceParallelGroup | None = None

    def __call__(
        self,
        model: PreparedModel,
        groups: Sequence[Group],
        temperature: float = 1.0,
        router_loss: bool = False,
        sequences: int = 1,
        details: bool = True,
        request: LogitsRequest | None = None,
        cache: PromptCache | None = None,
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
            request: What else to compute from the logits.
            cache: What `prompt_pass` has kept of the prompt that all of `groups` have.
        """
        passes = self._forward_passes(model, groups, sequences)
        options = {"output_router_logits": True} if router_loss else {}
        requested = RequestedScores(request, temperature) if request else None
        head = self.head
        if isinstance(head, ChunkedHead):
            # `single` makes many forward passes before one backward pass, and a kept chunk from each would add up.
            divisor = _REQUEST_CHUNK_DIVISOR if request else 1
            head = replace(head, keep_last_chunk=self.layout != "single", chunk_divisor=divisor)
        path = replace(self, head=head)

        def run_pass(lm: Any, pass_groups: Sequence[Group], earlier_tokens: int) -> tuple[Tensor, Any]:
            def score(logits: Tensor, targets: Tensor, first_token: int) -> Tensor:
                if requested:
                    return requested(logits, targets, earlier_tokens + first_token)
                return self.score_kernel(logits, targets, temperature, details)

            return path._forward(lm, path._inputs(pass_groups, model.device, cache), score, options)

        def run_passes(lm: Any) -> list[tuple[Tensor, Any]]:
            counts = [ScoredTokens(pass_groups, model.device).count for pass_groups in passes[:-1]]
            earlier_tokens = accumulate(counts, initial=0)
            return [run_pass(lm, *arguments) for arguments in zip(passes, earlier_tokens, strict=True)]

        results = model.run(run_passes)
        # The dummy passes are sliced off only after the concatenation, so that the backward pass still runs them.
        scored = ScoredTokens(groups, model.device)
        scores = scored.expand(torch.cat([pass_scores for pass_scores, _ in results])[: scored.count])
        total_router_loss = None
        if router_loss:
            real_passes = len(self._real_passes(groups))
            total_router_loss = torch.stack([aux_loss for _, aux_loss in results])[:real_passes].sum()
        entropy = scores[:, 1] if request and request.entropy_gradient else scores[:, 1].detach()
        from_logits = {name: scores[:, column] for column, name in enumerate(requested.names if requested else [], 3)}
        return TokenScores(scores[:, 0], entropy, scores[:, 2].detach(), total_router_loss, from_logits)

    def prompt_pass(self, model: PreparedModel, prompt_ids: list[int], cache: PromptCache) -> Tensor:
        """Run `model` on all but the last of `prompt_ids`, and keep the keys and values in `cache`.

        Returns that last token's log-prob, [1]. Its backward pass runs through every module of the model, as a Sharder
        expects, and takes along the gradients that `cache` has by then.
        """
        [groups] = self._forward_passes(model, [Group(prompt_ids[:-1], [Completion(prompt_ids[-1:])])], sequences=1)
        batch = PackedBatch(groups, model.device, self.kernel, key_value_hook=cache.record)
        inputs = PassInputs(batch, groups, model.device, self.sequence_group)

        def score(logits: Tensor, targets: Tensor, first_token: int) -> Tensor:
            return self.score_kernel(logits, targets, 1.0, False)

        path = self
        if isinstance(self.head, ChunkedHead):  # a kept chunk would hold on to a bf16 cast of the whole head
            path = replace(self, head=replace(self.head, keep_last_chunk=False))
        scores, _ = model.run(lambda lm: path._forward(lm, inputs, score, {}))
        return scores[:, 0]

    @torch.no_grad()
    def deferred_logits(
        self, model: PreparedModel, groups: Sequence[Group], sequences: int = 1, cache: PromptCache | None = None
    ) -> DeferredLogits:
        """The logits of a frozen `model` for `groups`, for a `LogitsRequest`. `sequences` and `cache` are as in a call.

        They are computed a chunk at a time, unless the path has no chunked head. That head has to be a linear layer.
        """

        copy_weights = model.placement.split or model.parking is not None

        def run_pass(lm: Any, pass_groups: Sequence[Group]) -> DeferredLogits:
            inputs = self._inputs(pass_groups, model.device, cache)
            if isinstance(self.head, ChunkedHead):
                return self.head.defer(lm, lambda: inputs.forward(lm), inputs.logit_indices, copy_weights)
            logits = inputs.forward(lm).logits.flatten(0, 1).index_select(0, inputs.logit_indices)
            return DeferredLogits(logits, lambda rows: rows)

        def run_passes(lm: Any) -> DeferredLogits:
            states = []
            for pass_groups in self._forward_passes(model, groups, sequences):
                deferred = run_pass(lm, pass_groups)
                states.append(deferred.states)
            return DeferredLogits(torch.cat(states)[: ScoredTokens(groups, model.device).count], deferred.project)

        return model.run(run_passes)

    def after_each_token(self) -> LogProbPath:
        """For a model with a scalar head: this path, but reading the head once the model has seen each token."""
        return replace(self, head=ScalarHead(after_token=True))

    def gives_finite_logps(self, model: PreparedModel) -> bool:
        """Whether `model` gives finite log-probs for a few random tokens, in all ranks. Every rank calls it at once."""
        with torch.no_grad():
            logps = self(model, probe_groups(model.lm)).logps
        return not model.ranks.any(not logps.isfinite().all())

    def cost(self, groups: Sequence[Group]) -> int:
        """The number of tokens that `groups` take up in this layout, including any padding."""
        if self.layout == "packed":
            return PackedBatch.cost(groups)
        lengths = [len(group.prompt_ids) + completion.length for group in groups for completion in group.completions]
        if self.layout == "single":
            return sum(lengths)
        return len(lengths) * max(lengths)

    @property
    def sequence_parallel_size(self) -> int:
        """The number of ranks that share each micro-batch."""
        return self.sequence_group.size if self.sequence_group else 1

    def _real_passes(self, groups: Sequence[Group]) -> list[Sequence[Group]]:
        if self.layout == "single":
            return [[replace(group, completions=[completion])] for group in groups for completion in group.completions]
        return [groups] if groups else []

    def _forward_passes(self, model: PreparedModel, groups: Sequence[Group], sequences: int) -> list[Sequence[Group]]:
        """The groups of each forward pass that one micro-batch takes, with any dummy passes last."""
        if self.layout == "packed" and model.lm.config._attn_implementation != ATTN_IMPLEMENTATION:
            raise UserError(  # its own attention would let one completion see another
                "This model is not set up for the packed log-prob path. Call Sharder.reference inside the policy's "
                "`with choose_logprob_path(...)` block, or choose a path for this model."
            )
        passes = self._real_passes(groups)
        required_passes = max(1, sequences) if self.layout == "single" else 1
        if len(passes) < required_passes:
            dummy_pass = probe_groups(model.lm)[-1:]
            passes += [dummy_pass] * (required_passes - len(passes))
        return passes

    def _inputs(self, groups: Sequence[Group], device: torch.device, cache: PromptCache | None) -> PassInputs:
        after_token = isinstance(self.head, ScalarHead) and self.head.after_token
        batch: PackedBatch | PaddedBatch
        if self.layout != "packed":
            batch = PaddedBatch(groups, device, after_token)
        elif cache:
            batch = PackedBatch(groups, device, self.kernel, after_token, cache.length, cache.prepend)
        else:
            batch = PackedBatch(groups, device, self.kernel, after_token)
        return PassInputs(batch, groups, device, self.sequence_group)

    def _forward(self, lm: Any, inputs: PassInputs, score: ScoreTokens, options: dict[str, bool]) -> tuple[Tensor, Any]:
        """One forward pass. Returns the scores [scored tokens, columns], and the router's loss or None."""
        logit_indices = inputs.logit_indices
        targets = inputs.targets

        def run_model() -> Any:
            return inputs.forward(lm, **options)

        if isinstance(self.head, ScalarHead):
            outputs, output = scalar_outputs(lm, run_model)
            selected = outputs.index_select(0, logit_indices)[:, None]  # [scored tokens, 1]
            scores = torch.nn.functional.pad(selected, (0, 2), value=torch.nan)
        elif self.head:
            scores, output = self.head.score(lm, run_model, logit_indices, targets, score)
        else:
            output = run_model()
            scores = score(output.logits.flatten(0, 1).index_select(0, logit_indices), targets, 0)
        return inputs.all_scores(scores), getattr(output, "aux_loss", None)
