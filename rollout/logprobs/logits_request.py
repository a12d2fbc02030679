"""What a loss can ask of the logits beyond log-probs: entropy with a gradient, or any function of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sharding import UserError


@dataclass(frozen=True)
class DeferredLogits:
    """A frozen model's logits for a micro-batch, of which only one chunk is computed at a time.

    Attributes:
        states: [scored tokens, hidden size]. What the model's LM head was given. An episode has only its mask's tokens.
        project: Turns some rows of `states` into their logits.
    """

    states: Tensor
    project: Callable[[Tensor], Tensor]


@dataclass(frozen=True, kw_only=True)
class LogitsRequest:
    """What `MicroBatch.score` is to compute from each chunk of logits, beside the log-probs.

    Attributes:
        entropy_gradient: Whether `TokenScores.entropy` has a gradient.
        reduce: Gets a chunk's logits, [tokens, vocabulary] in float32 and divided by the temperature, and those of
            `frozen` as keywords. It returns named tensors of [tokens], which become `TokenScores.from_logits`.
        frozen: Other models' logits for the same micro-batch, from `MicroBatch.deferred_logits`.
    """

    entropy_gradient: bool = False
    reduce: Callable[..., Mapping[str, Tensor]] | None = None
    frozen: Mapping[str, DeferredLogits] = field(default_factory=dict)


class RequestedScores:
    """Scores chunks as `score_tokens` does, but through autograd, and with a further column for each requested value.

    Attributes:
        names: Those of the further columns, once a chunk has been scored.
    """

    def __init__(self, request: LogitsRequest, temperature: float) -> None:
        self.names: list[str] = []
        self._request = request
        self._temperature = temperature

    def __call__(self, logits: Tensor, targets: Tensor, first_token: int) -> Tensor:
        logits = logits.float()
        targets = targets[:, None]
        tempered = self._tempered(logits)
        all_logps = tempered.log_softmax(-1)  # [tokens, vocabulary]
        logps = all_logps.gather(-1, targets)  # [tokens, 1]

        finite_logps = all_logps if self._request.entropy_gradient else all_logps.detach()
        finite_logps = finite_logps.clamp(min=-1e4)  # a logit of -inf would give NaN
        entropy = -(finite_logps.exp() * finite_logps).sum(-1, keepdim=True)
        untempered = logps.detach()
        if self._temperature != 1:
            untempered = logits.detach().log_softmax(-1).gather(-1, targets)
        return torch.cat([logps, entropy, untempered, *self._reduced(tempered, first_token)], dim=-1)

    def _tempered(self, logits: Tensor) -> Tensor:
        return logits if self._temperature == 1 else logits / self._temperature

    def _reduced(self, logits: Tensor, first_token: int) -> list[Tensor]:
        """The values of the request's function, each as [tokens, 1]."""
        if self._request.reduce is None:
            return []
        frozen = {}
        for name, deferred in self._request.frozen.items():
            states = deferred.states[first_token : first_token + len(logits)]
            is_dummy_pass = not len(states)
            frozen[name] = logits.detach() if is_dummy_pass else self._tempered(deferred.project(states).float())

        values = self._request.reduce(logits, **frozen)
        if not isinstance(values, Mapping) or any(value.shape != logits.shape[:1] for value in values.values()):
            raise UserError("`reduce_logits` has to return a dict of tensors that have one value for each token.")
        self.names = list(values)
        return [value.float()[:, None] for value in values.values()]
