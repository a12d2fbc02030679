"""From `--sharding` to a Sharder. Importing this module does not import torch."""

from __future__ import annotations

import logging
from importlib.metadata import version
from importlib.util import find_spec
from typing import TYPE_CHECKING

from sharding.errors import UserError
from sharding.options import BNB_OPTIMIZERS, OPTIONAL, SharderOptions, require_group_size
from sharding.plugins import Registry

if TYPE_CHECKING:
    from sharding.distributed.ranks import Ranks
    from sharding.sharder import Sharder

log = logging.getLogger("policy_zoo")

SHARDERS = Registry(
    flag="sharding",
    base="Sharder",
    base_options=SharderOptions,
    built_in={
        "none": "sharding.backends.replicated:Replicated",
        "ddp": "sharding.backends.replicated:Replicated",
        "fsdp2": "sharding.backends.fsdp2:FSDP2",
        "zero1": "sharding.backends.zero:Zero1",
        "zero2": "sharding.backends.zero:Zero2",
        "zero3": "sharding.backends.zero:Zero3",
    },
)


def sharder_options_class(name: str) -> type[SharderOptions]:
    """The options that the Sharder `name` takes: `SharderOptions`, or a plug-in's subclass with flags of its own."""
    return SHARDERS.options_class(name)


def make_sharder(options: SharderOptions, ranks: Ranks) -> Sharder:
    """Build the Sharder that `options.sharding` names. It holds no model until `load_policy`.

    Args:
        options: Its settings. Those that it cannot meet raise `UserError` here, before any weights are loaded.
        ranks: The run's processes, already entered as a context.
    """
    name, sharder_class = choose_sharder(options, ranks.size)
    if options.torch_compile and not sharder_class.compiles:
        log.warning("--torch_compile has no effect with --sharding %s, which gathers inside a layer. Use fsdp2.", name)
    if options.load_in_4bit and find_spec("bitsandbytes") is None:
        raise UserError("--load_in_4bit needs bitsandbytes. Install the extra: pip install '.[bitsandbytes]'")
    _check_optimizer(options, name, BNB_OPTIMIZERS in sharder_class.supports, ranks.device.type == "cuda")

    sharder = sharder_class(SHARDERS.options_for(sharder_class, options), ranks)
    is_automatic = options.sharding == "auto"
    log.info("Sharding: %s on %d rank(s)%s.", name, ranks.size, ", chosen automatically" if is_automatic else "")
    return sharder


def choose_sharder(options: SharderOptions, world_size: int) -> tuple[str, type[Sharder]]:
    """The name and the class of the Sharder that `make_sharder` would build. This needs no ranks and no device.

    Args:
        options: Its settings. Those that it could meet on no machine raise `UserError`.
        world_size: The number of ranks.
    """
    optional_flags = [name for name in OPTIONAL if getattr(options, name) is not getattr(SharderOptions, name)]
    name = _choose(optional_flags, options, world_size) if options.sharding == "auto" else options.sharding
    if name == "none" and world_size > 1:
        raise UserError(f"--sharding none is one process, but this launch has {world_size} ranks. Use ddp or fsdp2.")
    sharder_class = SHARDERS.find(name)

    for flag in optional_flags:
        if flag not in sharder_class.supports:
            able = [other for other in SHARDERS.built_in if flag in SHARDERS.find(other).supports]
            raise UserError(f"--{flag} does not work with --sharding {name}. Drop it, or use {' or '.join(able)}.")
    if name == "fsdp2" and options.load_in_4bit and version("torch").startswith("2.11."):
        raise UserError(
            "The FSDP2 of torch 2.11 cannot shard integer weights, so --load_in_4bit does not work with it. "
            "Install torch 2.12 or later, or use --sharding zero3 or ddp."
        )
    require_group_size("shard_group_size", options.shard_group_size or world_size, world_size)
    if options.has_8bit_moments and BNB_OPTIMIZERS not in sharder_class.supports:
        raise UserError(
            f"--optim {options.optim} does not work with --sharding {name}: its blocks of 256 values would be cut "
            "differently in each layout. Use --optim adamw, whose state is sharded there, or --sharding ddp."
        )
    if options.lora and options.lora.settings:
        from sharding.models.new_adapter import check_new_adapter  # it imports torch

        check_new_adapter(options.lora, world_size, options.load_in_4bit)
    return name, sharder_class


def _check_optimizer(options: SharderOptions, name: str, takes_bnb: bool, on_gpu: bool) -> None:
    """Refuse an optimizer that this machine cannot run. Paging changes no result, so it is only warned of."""
    is_paged = options.asks_for_paging and takes_bnb and on_gpu
    if options.asks_for_paging and not is_paged:
        where = f"with --sharding {name}, where --cpu_offload moves the state to the host" if on_gpu else "on a CPU"
        unpaged = "adamw_8bit" if options.has_8bit_moments else "adamw"
        log.warning("Paging has no effect %s, so --optim %s runs as %s.", where, options.optim, unpaged)
    if (options.has_8bit_moments or is_paged) and find_spec("bitsandbytes") is None:
        raise UserError(f"--optim {options.optim} needs bitsandbytes. Install the extra: pip install '.[bitsandbytes]'")


def _choose(optional_flags: list[str], options: SharderOptions, world_size: int) -> str:
    has_layout_flags = bool(set(optional_flags) - {"load_in_4bit"})
    if world_size == 1 and not has_layout_flags:
        return "none"
    # A 4-bit base mostly fits on one device, and then gathering it for every pass would only cost time.
    stays_unsharded = options.load_in_4bit and not has_layout_flags
    return "ddp" if stays_unsharded or options.has_8bit_moments else "fsdp2"
