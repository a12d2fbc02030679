"""The LM head, applied in chunks to the completion tokens only."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollout.attention import Unsupported
from rollout.logprobs.projection import Projection
from rollout.patching import replaced_forward
from sharding.models.layers import pass_dtype
from sharding.models.precision import weight_owners, weights_as
from sharding.models.products import is_plain

CHUNK_LOGITS = 1 << 25  # 128 MiB in float32
GPU_CHUNK_LOGITS = 1 << 28  # 1,766 tokens of a 152k vocabulary. With far fewer, a matmul waits for the head's weights
CACHED_LOGITS = 1 << 19
Score = Callable[[Tensor, Tensor], Tensor]  # from logits and targets


def chunk_logits(on_gpu: bool) -> int:
    return GPU_CHUNK_LOGITS if on_gpu else CHUNK_LOGITS


def score_tokens(logits: Tensor, targets: Tensor, temperature: float, details: bool) -> Tensor:
    """From logits [tokens, vocabulary] to [tokens, 3]: the fields of `TokenScores`. Only the first has a gradient.

    The logits are overwritten. Without `details` and without gradients, the other two are not computed, and are NaN.
    """
    logits, targets = logits.float(), targets[:, None]
    if not (details or logits.requires_grad):
        return torch.nn.functional.pad(_chosen(logits, targets, temperature), (0, 2), value=torch.nan)
    untempered = None if temperature == 1 else _chosen(logits.detach(), targets, 1)
    chosen, entropy = _Chosen.apply(logits, targets, temperature)
    return torch.cat([chosen, entropy, chosen.detach() if untempered is None else untempered], dim=-1)


def _pieces(logits: Tensor, targets: Tensor, temperature: float) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Some rows of the logits, with their log-probs and their targets'. On a CPU, so few that they stay cached."""
    size = max(1, CACHED_LOGITS // logits.shape[1] if logits.is_cpu else len(logits))
    for rows, own in zip(logits.split(size), targets.split(size), strict=True):
        logps = (rows if temperature == 1 else rows / temperature).log_softmax(-1)
        yield rows, logps, logps.gather(-1, own)


def _chosen(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    return torch.cat([chosen for *_, chosen in _pieces(logits, targets, temperature)])


class _Chosen(torch.autograd.Function):
    """The targets' log-probs and the entropy. The logits' memory holds the probabilities, and then their gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        probs, parts = logits.detach(), []
        for rows, logps, chosen in _pieces(probs, targets, temperature):
            terms = logps.mul_(torch.exp(logps, out=rows))
            parts.append((chosen, -terms.nansum(-1, keepdim=True)))  # a token ruled out with -inf adds nothing
        chosen, entropy = (torch.cat(column) for column in zip(*parts, strict=True))  # [tokens, 1] each
        ctx.save_for_backward(probs, targets)
        ctx.mark_non_differentiable(entropy)
        ctx.temperature = temperature
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        (probs, targets), gradient = ctx.saved_tensors, gradient / ctx.temperature
        return probs.mul_(-gradient).scatter_add_(-1, targets, gradient), None, None


def _with_this_pass_weights(layer: Any, forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A chunk is recomputed after the pass has ended, when the layer has its stored weights again."""
    dtype = pass_dtype()
    owners = weight_owners(layer)

    def project(hidden: Tensor) -> Tensor:
        with weights_as(owners, dtype):
            return forward(hidden)

    return project


def _compute_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


@dataclass(frozen=True)
class ChunkedHead:
    """What a model does to the output of its head layer: multiply by `scale`, then soft-cap."""

    vocabulary: int
    scale: float
    softcap: float | None
    keeps_last: bool = True  # chunk for the backward pass. That begins with it, so it adds nothing to the peak

    @classmethod
    def measure(cls, lm: Any, ids: Tensor) -> ChunkedHead:
        """Find scale and cap by sending known values through the model, as every family names them differently."""
        if (layer := lm.get_output_embeddings()) is None:
            raise Unsupported("it names no head layer")
        shape = lm(input_ids=ids, use_cache=False).logits.shape

        def response(values: Tensor) -> Tensor:
            with replaced_forward(layer, lambda _: values.expand(shape).clone()):
                return lm(input_ids=ids, use_cache=False).logits[0, -1]

        values = torch.linspace(-300, 300, shape[-1], device=ids.device)
        values[:2] = torch.tensor([2.0**-12, 2.0**30])
        logits = response(values)
        scale, top = float(logits[0] / values[0]), float(logits[1])
        head = cls(shape[-1], scale, top if top < scale * 2.0**29 else None)
        if not torch.allclose(head._finish(values), logits, rtol=1e-5, atol=1e-6):
            raise Unsupported("it does more to its logits than scale and cap them")
        return head

    def score(self, lm: Any, run: Callable[[], Any], predictors: Tensor, targets: Tensor, score: Score) -> Any:
        """`score` for the model's output at `predictors` during `run()`, and what `run()` returned.

        The chunks run as the head layer's own forward, which is when a sharded layer has its weights. The scores are
        taken after the layer's hooks, by which it gets them again in the backward pass.
        """
        layer = lm.get_output_embeddings()
        own_forward = layer.forward
        size = max(1, chunk_logits(targets.is_cuda) // self.vocabulary)
        sums_gradient = torch.is_grad_enabled() and len(targets) > size and is_plain(layer)
        results = []

        def chunks(hidden: Tensor) -> Tensor:
            project = _with_this_pass_weights(layer, own_forward)
            if sums_gradient and layer.weight.requires_grad and layer.weight.dtype == _compute_dtype(hidden):
                project = Projection(layer)

            def chunk(hidden: Tensor, targets: Tensor) -> Tensor:
                return score(self._finish(project(hidden)), targets)

            sizes = [(len(targets) - 1) % size + 1] + [size] * ((len(targets) - 1) // size)
            *others, last = zip(
                hidden.flatten(0, -2).index_select(0, predictors).split(sizes), targets.split(sizes), strict=True
            )
            forget = partial(checkpoint, chunk, use_reentrant=False) if torch.is_grad_enabled() else chunk
            return torch.cat([*(forget(*piece) for piece in others), (chunk if self.keeps_last else forget)(*last)])

        def keep(module: Any, inputs: Any, scores: Tensor) -> Tensor:
            results.append(scores)
            return scores[None].clone()  # stands in for the logits, which the model may go on to change in place

        with replaced_forward(layer, chunks), layer.register_forward_hook(keep):
            output = run()
        (scores,) = results
        return scores, output

    def _finish(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return (logits / self.softcap).tanh() * self.softcap if self.softcap else logits
