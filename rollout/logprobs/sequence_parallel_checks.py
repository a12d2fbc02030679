"""Which sequence-parallel sizes a model can take, from its config alone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rollout.logprobs.path_selection import why_not_batched
from rollout.logprobs.token_counts import packs_by_default
from sharding import UserError


@dataclass(frozen=True, kw_only=True)
class SequenceParallelLimits:
    """What limits a run's `--sequence_parallel_size`.

    Attributes:
        configs: The config of each model that the update runs, by what a message calls it, such as "the policy".
        logprob_path: The flag of that name.
        longest: The most tokens in a sequence.
        router_loss: Whether a mixture of experts' load-balancing loss is asked for.
    """

    configs: Mapping[str, Any]
    logprob_path: str = "auto"
    longest: int = 0
    router_loss: bool = False

    def sizes(self, world_size: int) -> list[int]:
        """The sizes that work on `world_size` ranks, in ascending order. 1 is always among them."""
        if self._unpacked_model():
            return [1]
        largest = min(world_size, *map(_query_heads, self.configs.values()))
        return [size for size in range(1, largest + 1) if world_size % size == 0]

    def require(self, size: int, world_size: int) -> None:
        """Raise UserError, with the cause and the sizes that work, unless `size` works on `world_size` ranks."""
        sizes = self.sizes(world_size)
        if size in sizes:
            return
        unpacked_model = self._unpacked_model()
        if unpacked_model:
            cause = f"needs the packed log-prob path, which {unpacked_model}"
        elif world_size % size:
            cause = f"does not divide the {world_size} rank(s)"
        else:
            heads, name = min((_query_heads(config), name) for name, config in self.configs.items())
            cause = f"is more than the {heads} attention head(s) of {name}"
        remedy = "Only 1 works" if sizes == [1] else f"Give one of {', '.join(map(str, sizes))}"
        raise UserError(f"--sequence_parallel_size {size} {cause}. {remedy}.")

    def _unpacked_model(self) -> str | None:
        """A clause that names a model which cannot take the packed path and says why, or None if all can."""
        for name, config in self.configs.items():
            reason = why_not_batched(config, self.longest, self.router_loss)
            reason = reason or _why_not_packed(config, self.logprob_path)
            if reason:
                return f"{name} cannot take: {reason}"
        return None


def _why_not_packed(config: Any, request: str) -> str | None:
    if request == "plain":
        return "--logprob_path plain rules it out"
    if not _query_heads(config):
        return "it has no attention heads"
    if request == "auto" and not packs_by_default(config):
        return f"{config.model_type} is not known to pack exactly (--logprob_path packed would try it)"
    return None


def _query_heads(config: Any) -> int:
    return getattr(config.get_text_config(), "num_attention_heads", 0)
