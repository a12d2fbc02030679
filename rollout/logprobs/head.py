"""The LM head, applied in chunks to the completion tokens only."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollout.attention import Unsupported

CHUNK_LOGITS = 1 << 25  # 128 MiB in float32


def score_tokens(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """From logits [tokens, vocabulary] to [tokens, 3]: the fields of `TokenScores`. Only the first has a gradient."""
    logits = logits.float()
    logps = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    chosen = logps.gather(-1, targets[:, None])[:, 0]
    with torch.no_grad():
        entropy = -logps.exp().mul_(logps).nansum(-1)  # a token ruled out with -inf adds nothing
        untempered = chosen if temperature == 1 else logits.gather(-1, targets[:, None])[:, 0] - logits.logsumexp(-1)
    return torch.stack([chosen, entropy, untempered.detach()], dim=-1)


@contextmanager
def _replaced_forward(module: Any, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    previous = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if previous is not None:
            module.forward = previous


@dataclass(frozen=True)
class ChunkedHead:
    """What a model does to the output of its head layer: multiply by `scale`, then soft-cap."""

    vocabulary: int
    scale: float
    softcap: float | None

    @classmethod
    def measure(cls, lm: Any, ids: Tensor) -> ChunkedHead:
        """Find scale and cap by sending known values through the model, as every family names them differently."""
        if (layer := lm.get_output_embeddings()) is None:
            raise Unsupported("it names no head layer")
        shape = lm(input_ids=ids, use_cache=False).logits.shape

        def response(values: Tensor) -> Tensor:
            with _replaced_forward(layer, lambda _: values.expand(shape).clone()):
                return lm(input_ids=ids, use_cache=False).logits[0, -1]

        values = torch.linspace(-300, 300, shape[-1], device=ids.device)
        values[:2] = torch.tensor([2.0**-12, 2.0**30])
        logits = response(values)
        scale, top = float(logits[0] / values[0]), float(logits[1])
        head = cls(shape[-1], scale, top if top < scale * 2.0**29 else None)
        if not torch.allclose(head._finish(values), logits, rtol=1e-5, atol=1e-6):
            raise Unsupported("it does more to its logits than scale and cap them")
        return head

    def score(self, lm: Any, run: Callable[[], Any], predictors: Tensor, targets: Tensor, temperature: float) -> Any:
        """`score_tokens` for the model's output at `predictors` during `run()`, and what `run()` returned.

        The chunks run as the head layer's own forward, which is when a sharded layer has its weights. The scores are
        taken after the layer's hooks, by which it gets them again in the backward pass.
        """
        layer = lm.get_output_embeddings()
        project, size = layer.forward, max(1, CHUNK_LOGITS // self.vocabulary)
        results = []

        def chunk(hidden: Tensor, targets: Tensor) -> Tensor:
            return score_tokens(self._finish(project(hidden)), targets, temperature)

        def chunks(hidden: Tensor) -> Tensor:
            pieces = zip(hidden.flatten(0, -2)[predictors].split(size), targets.split(size), strict=True)
            if torch.is_grad_enabled():  # keep no logits for the backward pass
                return torch.cat([checkpoint(chunk, *piece, use_reentrant=False) for piece in pieces])
            return torch.cat([chunk(*piece) for piece in pieces])

        def keep(module: Any, inputs: Any, scores: Tensor) -> Tensor:
            results.append(scores)
            return scores[None].clone()  # stands in for the logits, which the model may go on to change in place

        with _replaced_forward(layer, chunks), layer.register_forward_hook(keep):
            output = run()
        (scores,) = results
        return scores, output

    def _finish(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return (logits / self.softcap).tanh() * self.softcap if self.softcap else logits
