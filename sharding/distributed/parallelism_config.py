"""accelerate's `parallelism_config`, which comes from `accelerate launch` or from a recipe, as our flags."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from sharding.errors import UserError

SIZE_KEYS = ("dp_replicate_size", "dp_shard_size", "tp_size", "cp_size", "sp_size")
# They choose how accelerate cuts a batch and runs attention, and do not change the result.
_METHOD_KEYS = (
    "cp_backend",
    "cp_comm_strategy",
    "cp_handler",
    "sp_attn_implementation",
    "sp_backend",
    "sp_handler",
    "sp_seq_length",
    "sp_seq_length_is_variable",
    "tp_handler",
)
_MAX_SIZE = 10**6


def parallelism_flags(config: Mapping[str, Any], world_size: int | None, is_fsdp: bool) -> dict[str, int]:
    """The flag values, by name, that the fields of accelerate's `ParallelismConfig` ask for.

    `cp_size` becomes `sequence_parallel_size` as `sp_size` does. What cannot be met raises `UserError`.

    Args:
        config: The fields that are set. Their names may start with `parallelism_config_`, as in an accelerate config.
        world_size: The number of ranks that the sizes have to make up, or None if a flag overrides them.
        is_fsdp: Whether the Sharder is FSDP2. As in accelerate, no other shards by the data-parallel sizes.
    """
    given = _given_sizes(config)
    sizes = dict.fromkeys(SIZE_KEYS, 1) | given
    if sizes["tp_size"] > 1:
        raise UserError(
            "Tensor parallelism is not supported. Set parallelism_config's tp_size to 1, and give its ranks to "
            "dp_shard_size, or for long sequences to sp_size."
        )
    if sizes["cp_size"] > 1 and sizes["sp_size"] > 1:
        raise UserError("parallelism_config has both a cp_size and an sp_size, which accelerate refuses too. Keep one.")

    sequence_size = sizes["sp_size"] * sizes["cp_size"]
    has_data_parallel_size = sizes["dp_replicate_size"] * sizes["dp_shard_size"] > 1  # or it takes the other ranks
    total = math.prod(sizes.values())
    # One process may only be planning a launch. If it is to train, --sequence_parallel_size is refused.
    if sequence_size > 1 and has_data_parallel_size and world_size not in (None, 1, total):
        product = " x ".join(f"{name} {size}" for name, size in sizes.items() if size > 1)
        raise UserError(
            f"parallelism_config is for {total} ranks ({product}), but this launch has {world_size}. "
            "Change its sizes or the number of processes."
        )

    flags = {}
    if given.keys() & {"sp_size", "cp_size"}:
        flags["sequence_parallel_size"] = sequence_size
    if is_fsdp and sizes["dp_replicate_size"] > 1:
        flags["shard_group_size"] = sizes["dp_shard_size"] * sequence_size  # a sequence's ranks shard the weights too
    return flags


def checked_size(what: str, value: Any) -> int:
    """`value`, a number or its text, as a number of ranks. `what` names the setting in the error."""
    text = str(value)
    if not (text.isascii() and text.isdigit() and len(text) < 10 and 1 <= int(text) <= _MAX_SIZE):
        raise UserError(f"{what} must be a whole number from 1 to {_MAX_SIZE:,}, not {text[:40]!r}.")
    return int(text)


def _given_sizes(config: Mapping[str, Any]) -> dict[str, int]:
    sizes = {}
    for key, value in config.items():
        name = str(key).removeprefix("parallelism_config_")
        if name not in SIZE_KEYS + _METHOD_KEYS:
            raise UserError(f"parallelism_config has no field {key!r}. Its sizes are {', '.join(SIZE_KEYS)}.")
        if name in SIZE_KEYS and value is not None:
            sizes[name] = checked_size(f"parallelism_config's {name}", value)
    return sizes
