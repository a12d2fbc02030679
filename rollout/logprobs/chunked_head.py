"""The LM head, applied in chunks and to completion tokens only, so that the logits are never all in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from rollout.attention_hook import FastPathUnsupported
from rollout.logprobs.head_projection import HeadProjection
from rollout.logprobs.logits_request import DeferredLogits
from sharding import UserError
from sharding.activations.gradient_checkpointing import pass_dtype
from sharding.cpu.onednn_linear import is_plain_linear
from sharding.models.forward_patch import patched_forward
from sharding.models.mixed_precision import weight_owners, weights_as

CHUNK_LOGITS = 1 << 25  # 128 MiB in float32
GPU_CHUNK_LOGITS = 1 << 28  # 1,766 tokens of a 152k vocabulary. With far fewer, reading the weights limits the matmul
CPU_CACHE_LOGITS = 1 << 19  # few enough to stay in a CPU's cache

# From a chunk's logits [tokens, vocabulary], its targets [tokens] and the index of its first token, to its scores
# [tokens, columns]. The first three columns are those of `score_tokens`.
ScoreTokens = Callable[[Tensor, Tensor, int], Tensor]


def chunk_logits(on_gpu: bool) -> int:
    """The most logits, tokens times vocabulary, in one chunk."""
    return GPU_CHUNK_LOGITS if on_gpu else CHUNK_LOGITS


def score_tokens(logits: Tensor, targets: Tensor, temperature: float, details: bool) -> Tensor:
    """Each token's log-prob, entropy and log-prob at temperature 1, as [tokens, 3]. Only the first has a gradient.

    Args:
        logits: [tokens, vocabulary]. They are overwritten.
        targets: [tokens], the ids of the tokens to score.
        temperature: The logits are divided by it.
        details: Whether the last two values are needed. Without it and without gradients, they are NaN.
    """
    logits = logits.float()
    targets = targets[:, None]
    if not (details or logits.requires_grad):
        logps = _target_logps(logits, targets, temperature)
        return torch.nn.functional.pad(logps, (0, 2), value=torch.nan)

    untempered = None
    if temperature != 1:  # first, because the next call overwrites the logits
        untempered = _target_logps(logits.detach(), targets, 1)
    logps, entropy = _LogProbsAndEntropy.apply(logits, targets, temperature)
    if untempered is None:
        untempered = logps.detach()
    return torch.cat([logps, entropy, untempered], dim=-1)


def _log_softmax_in_blocks(
    logits: Tensor, targets: Tensor, temperature: float
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each block of tokens: a view of its logits, all of its log-probs, and its targets' log-probs [block, 1].

    On a CPU a block is small enough to stay in the cache. On a GPU all tokens are one block.
    """
    block_size = max(1, CPU_CACHE_LOGITS // logits.shape[1] if logits.is_cpu else len(logits))
    for block, block_targets in zip(logits.split(block_size), targets.split(block_size), strict=True):
        all_logps = (block if temperature == 1 else block / temperature).log_softmax(-1)
        yield block, all_logps, all_logps.gather(-1, block_targets)


def _target_logps(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """The targets' log-probs, [tokens, 1]."""
    return torch.cat([logps for _, _, logps in _log_softmax_in_blocks(logits, targets, temperature)])


class _LogProbsAndEntropy(torch.autograd.Function):
    """The targets' log-probs and the entropy, each [tokens, 1], with no second tensor of the logits' size kept.

    The forward pass overwrites the logits with the probabilities, and the backward pass those with the gradient.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        probs = logits.detach()  # once the loop has overwritten each block
        block_logps = []
        block_entropies = []
        for block, all_logps, target_logps in _log_softmax_in_blocks(probs, targets, temperature):
            torch.exp(all_logps, out=block)
            p_log_p = all_logps.mul_(block)
            block_logps.append(target_logps)
            block_entropies.append(-p_log_p.nansum(-1, keepdim=True))  # a logit of -inf gives NaN, and counts as 0
        logps = torch.cat(block_logps)
        entropy = torch.cat(block_entropies)
        ctx.save_for_backward(probs, targets)
        ctx.mark_non_differentiable(entropy)
        ctx.temperature = temperature
        return logps, entropy

    @staticmethod
    def backward(ctx: Any, grad_logps: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        probs, targets = ctx.saved_tensors
        grad_logps = grad_logps / ctx.temperature
        # grad_logps * (one_hot(targets) - probs), in place
        grad_logits = probs.mul_(-grad_logps).scatter_add_(-1, targets, grad_logps)
        return grad_logits, None, None


def _with_current_weight_dtype(layer: Any, forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Wrap `forward` so that it always casts the layer's weights as the current forward pass does.

    A chunk is recomputed in the backward pass, when the layer's weights are in their storage dtype again.
    """
    dtype = pass_dtype()
    owners = weight_owners(layer)

    def project(hidden: Tensor) -> Tensor:
        with weights_as(owners, dtype):
            return forward(hidden)

    return project


def _compute_dtype(hidden: Tensor) -> torch.dtype:
    """The dtype in which a matmul with `hidden` runs."""
    device_type = hidden.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else hidden.dtype


def _chunk_sizes(tokens: int, chunk_size: int) -> list[int]:
    """The first chunk takes the remainder, and the others are full."""
    full_chunks, remainder = divmod(tokens - 1, chunk_size)
    return [remainder + 1] + [chunk_size] * full_chunks


@dataclass(frozen=True)
class ChunkedHead:
    """Computes a model's LM head in chunks. It repeats what the model does to the head's output: scale, then soft-cap.

    Attributes:
        vocabulary: The number of logits for each token.
        scale: The head's output is multiplied by it.
        softcap: The limit of the tanh soft cap, or None if the model has none.
        keep_last_chunk: Whether the last chunk is saved for the backward pass, where the others are recomputed. The
            backward pass begins with that chunk, so saving it adds nothing to the peak memory.
        chunk_divisor: Chunks are this many times smaller than usual, for a score that makes copies of the logits.
    """

    vocabulary: int
    scale: float
    softcap: float | None
    keep_last_chunk: bool = True
    chunk_divisor: int = 1

    @classmethod
    def measure(cls, lm: Any, ids: Tensor) -> ChunkedHead:
        """Find a model's scale and soft cap, by making its head output known values and reading its logits.

        They are not read from the config, as every model family names them differently. `ids` is any [1, tokens].
        """
        layer = lm.get_output_embeddings()
        if layer is None:
            raise FastPathUnsupported("it has no output embeddings")
        shape = lm(input_ids=ids, use_cache=False).logits.shape
        vocabulary = shape[-1]

        # The first value is too small for a cap to change it, and the second is so large that it becomes the cap.
        head_output = torch.linspace(-300, 300, vocabulary, device=ids.device)
        head_output[:2] = torch.tensor([2.0**-12, 2.0**30])
        with patched_forward(layer, lambda _: head_output.expand(shape).clone()):
            logits = lm(input_ids=ids, use_cache=False).logits[0, -1]

        scale = float(logits[0] / head_output[0])
        largest_logit = float(logits[1])
        is_capped = largest_logit < scale * 2.0**29
        head = cls(vocabulary, scale, softcap=largest_logit if is_capped else None)
        if not torch.allclose(head._scale_and_cap(head_output), logits, rtol=1e-5, atol=1e-6):
            raise FastPathUnsupported("it does more to its logits than scale and cap them")
        return head

    def score(
        self, lm: Any, run_model: Callable[[], Any], logit_indices: Tensor, targets: Tensor, score: ScoreTokens
    ) -> tuple[Tensor, Any]:
        """Run the model, with its head replaced by one that scores the targets chunk by chunk.

        The chunks run inside the head layer's forward, because a sharded layer has its weights only then. The scores
        are taken after the layer's hooks, through which it gathers its weights again in the backward pass.

        Args:
            lm: The model.
            run_model: Makes one forward pass of `lm`.
            logit_indices: For each target, the index in the flattened input whose logits predict it.
            targets: [completion tokens], the ids of the tokens to score.
            score: What computes a chunk's scores from its logits.

        Returns:
            The scores [completion tokens, columns], and the result of `run_model`, whose logits are a placeholder.
        """
        layer = lm.get_output_embeddings()
        original_forward = layer.forward
        chunk_size = max(1, chunk_logits(targets.is_cuda) // self.chunk_divisor // self.vocabulary)
        may_share_gradient = torch.is_grad_enabled() and len(targets) > chunk_size and is_plain_linear(layer)
        captured = []

        def chunked_forward(hidden: Tensor) -> Tensor:
            project = _with_current_weight_dtype(layer, original_forward)
            if may_share_gradient and layer.weight.requires_grad and layer.weight.dtype == _compute_dtype(hidden):
                project = HeadProjection(layer)
            selected = hidden.flatten(0, -2).index_select(0, logit_indices)  # [completion tokens, hidden size]
            return self._score_in_chunks(project, selected, targets, score, chunk_size)

        def capture_scores(module: Any, inputs: Any, scores: Tensor) -> Tensor:
            captured.append(scores)
            return scores[None].clone()  # a placeholder for the logits, which the model may then change in place

        with patched_forward(layer, chunked_forward), layer.register_forward_hook(capture_scores):
            output = run_model()
        [scores] = captured
        return scores, output

    def defer(self, lm: Any, run_model: Callable[[], Any], logit_indices: Tensor, copy_weights: bool) -> DeferredLogits:
        """Run a frozen model up to its head. The first arguments are as for `score`.

        `copy_weights` is for a model that is sharded or offloaded, and so frees the head's weights after the pass.
        """
        layer = lm.get_output_embeddings()
        if not is_plain_linear(layer):
            raise UserError(
                f"The LM head of {lm.name_or_path or type(lm).__name__} is no plain linear layer, so its logits cannot "
                "be computed in chunks. If it has an adapter, merge that with python -m algos.export --merge."
            )
        captured = []

        def capture_inputs(hidden: Tensor) -> Tensor:
            weights = [weight.detach() for weight in (layer.weight, layer.bias) if weight is not None]
            if copy_weights:
                weights = [weight.clone() for weight in weights]
            states = hidden.flatten(0, -2).index_select(0, logit_indices).to(weights[0].dtype)
            captured.append(DeferredLogits(states, lambda rows: self._scale_and_cap(linear(rows, *weights))))
            return hidden[..., :1].clone()  # a placeholder for the logits

        with patched_forward(layer, capture_inputs):
            run_model()
        [deferred] = captured
        return deferred

    def _score_in_chunks(
        self, project: Callable[[Tensor], Tensor], hidden: Tensor, targets: Tensor, score: ScoreTokens, chunk_size: int
    ) -> Tensor:
        def score_chunk(chunk_hidden: Tensor, chunk_targets: Tensor, first_token: int) -> Tensor:
            return score(self._scale_and_cap(project(chunk_hidden)), chunk_targets, first_token)

        sizes = _chunk_sizes(len(targets), chunk_size)
        first_tokens = accumulate(sizes[:-1], initial=0)
        scores = []
        for index, chunk in enumerate(zip(hidden.split(sizes), targets.split(sizes), first_tokens, strict=True)):
            is_kept = self.keep_last_chunk and index == len(sizes) - 1
            if torch.is_grad_enabled() and not is_kept:
                scores.append(checkpoint(score_chunk, *chunk, use_reentrant=False))
            else:
                scores.append(score_chunk(*chunk))
        return torch.cat(scores)

    def _scale_and_cap(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        if self.softcap:
            return (logits / self.softcap).tanh() * self.softcap
        return logits
