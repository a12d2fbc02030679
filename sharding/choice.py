"""From `--sharding` to a Sharder."""

from __future__ import annotations

import logging
from importlib.metadata import EntryPoint, entry_points

from sharding.base import Sharder
from sharding.errors import UserError, first_line
from sharding.launch.ranks import Ranks
from sharding.models.quantized import require_bitsandbytes
from sharding.options import OPTIONAL, Options

log = logging.getLogger("policy_zoo")

ENTRY_POINTS = "policy_zoo.sharders"
_BUILT_IN = {
    "none": "sharding.backends.replicated:Replicated",
    "ddp": "sharding.backends.replicated:Replicated",
    "fsdp2": "sharding.backends.fsdp2:FSDP2",
    **{f"zero{stage}": f"sharding.backends.zero:Zero{stage}" for stage in (1, 2, 3)},
}


def find_sharder(name: str) -> type[Sharder]:
    known = {point.name: point.value for point in entry_points(group=ENTRY_POINTS)} | _BUILT_IN
    if name not in known and ":" not in name:
        raise UserError(f"There is no Sharder {name!r}. --sharding takes auto, {', '.join(known)} or module:Class.")
    try:
        kind = EntryPoint(name, known.get(name, name), ENTRY_POINTS).load()
    except (ImportError, AttributeError) as error:
        raise UserError(
            f"Cannot load --sharding {name}: {first_line(error)}. Check the name, and that its module is installed."
        ) from error
    if not (isinstance(kind, type) and issubclass(kind, Sharder)):
        raise UserError(f"--sharding {name} is not a Sharder. Name a subclass of sharding.Sharder.")
    if missing := sorted(kind.__abstractmethods__):
        raise UserError(f"--sharding {name} lacks {', '.join(missing)}. Define them.")
    return kind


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
    if options.load_in_4bit:
        require_bitsandbytes()
    sharder = kind(options, ranks)
    log.info("Sharding: %s on %d rank(s)%s.", chosen, ranks.size, ", chosen automatically" if name == "auto" else "")
    return sharder
