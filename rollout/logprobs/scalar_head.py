"""Reading the head of a critic or a reward model, which gives one number for each token."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class ScalarHead:
    """Takes the place of a ChunkedHead for a sequence classifier with one output.

    Attributes:
        after_token: Whether a token's number is read once the model has seen that token, as a reward model's score is.
            Otherwise it is read just before, where a critic's value and the token's logits are.
    """

    after_token: bool = False


def scalar_outputs(lm: Any, run_model: Callable[[], Any]) -> tuple[Tensor, Any]:
    """The head's output for every input token, flattened, before the model picks the last. Also the model's result."""
    captured = []
    with lm.score.register_forward_hook(lambda module, inputs, output: captured.append(output)):
        result = run_model()
    [outputs] = captured  # [sequences, tokens, 1]
    return outputs.flatten().float(), result
