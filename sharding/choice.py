"""From `--sharding` to a Sharder."""

from __future__ import annotations

import logging

from sharding.base import Sharder
from sharding.errors import UserError
from sharding.launch.ranks import Ranks
from sharding.models.quantized import require_bitsandbytes
from sharding.options import OPTIONAL, Options
from sharding.plugins import find_class

log = logging.getLogger("policy_zoo")

_BUILT_IN = {
    "none": "sharding.backends.replicated:Replicated",
    "ddp": "sharding.backends.replicated:Replicated",
    "fsdp2": "sharding.backends.fsdp2:FSDP2",
    **{f"zero{stage}": f"sharding.backends.zero:Zero{stage}" for stage in (1, 2, 3)},
}


def find_sharder(name: str) -> type[Sharder]:
    return find_class("sharding", name, Sharder, _BUILT_IN)


def make_sharder(name: str, options: Options, ranks: Ranks) -> Sharder:
    """What cannot be met is refused here, before any weights are loaded."""
    asked = [flag for flag in OPTIONAL if getattr(options, flag) is not getattr(Options, flag)]
    chosen = name
    if name == "auto":
        chosen = "ddp" if options.load_in_4bit else "fsdp2"
        chosen = "none" if ranks.size == 1 and set(asked) <= {"load_in_4bit"} else chosen
    if chosen == "none" and ranks.size > 1:
        raise UserError(f"--sharding none is one process, but this launch has {ranks.size} ranks. Use ddp or fsdp2.")
    kind = find_sharder(chosen)
    for flag in asked:
        if flag not in kind.supports:
            able = [other for other in _BUILT_IN if flag in find_sharder(other).supports]
            raise UserError(f"--{flag} does not work with --sharding {chosen}. Drop it, or use {' or '.join(able)}.")
    if options.torch_compile and not kind.compiles:
        log.warning(
            "--torch_compile has no effect with --sharding %s, which gathers inside a layer. Use fsdp2.", chosen
        )
    if options.load_in_4bit:
        require_bitsandbytes()
    sharder = kind(options, ranks)
    log.info("Sharding: %s on %d rank(s)%s.", chosen, ranks.size, ", chosen automatically" if name == "auto" else "")
    return sharder
