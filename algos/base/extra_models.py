"""The models that an algorithm can declare beside the policy and the reference."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class FrozenModel:
    """A frozen language model with the policy's tokenizer. It is sharded and offloaded as the reference is.

    Attributes:
        name: Its key in `Batch.frozen_logps`, or its keyword in `Algorithm.reduce_logits`.
        source: A Hub id, a folder, or a model object, which is copied.
        gives_logits: With True, `Algorithm.reduce_logits` gets its logits, and `Batch.frozen_logps` has nothing of it.
    """

    name: str
    source: Any
    gives_logits: bool = False


@dataclass(frozen=True)
class Critic:
    """A second trained model, whose head gives one number for each token: `Batch.values`.

    It has an optimizer of its own, and is sharded, clipped and checkpointed as the policy is. Under LoRA it gets an
    adapter too. The gradient of the algorithm's `loss` trains both models.

    Attributes:
        source: A causal language model, or a sequence classifier with one output, whose head is kept. It is a Hub id,
            a folder, or a model object, which is copied. With None, it is the policy as training begins.
        learning_rate: Its peak learning rate, on the policy's schedule. With None, it is the policy's.
    """

    source: Any = None
    learning_rate: float | None = None


def frozen_models_of(declared: Sequence[FrozenModel | Critic]) -> list[FrozenModel]:
    """The frozen ones among an algorithm's `declared` models."""
    return [model for model in declared if isinstance(model, FrozenModel)]


def critic_of(declared: Sequence[FrozenModel | Critic]) -> Critic | None:
    """The critic among an algorithm's `declared` models, if there is one."""
    return next((model for model in declared if isinstance(model, Critic)), None)
