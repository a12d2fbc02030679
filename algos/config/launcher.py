"""Settings that come from an accelerate config or a DeepSpeed JSON. Flags override them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from algos.config.settings import Settings
from algos.trainer.options import OWN_BATCH_SIZE_FLAGS, TRL_BATCH_SIZE_FLAGS
from sharding import FlagGroup, launcher_settings


def settings_for_launch(
    given: dict[str, Any],
    groups: Mapping[str, type[FlagGroup]] | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> Settings:
    """The settings from the flags that were `given`, then from the launcher's config, then from `defaults`."""
    with_defaults = {**(defaults or {}), **given}
    from_flags = Settings.from_flags(with_defaults, groups)
    given_size = from_flags.sharder.sequence_parallel_size if "sequence_parallel_size" in given else None
    has_step_size = any(getattr(from_flags.training, name) for name in OWN_BATCH_SIZE_FLAGS)
    implied = launcher_settings(from_flags.sharder.deepspeed, given_size, from_flags.memory.num_gpus, has_step_size)
    if has_step_size:
        implied = {name: value for name, value in implied.items() if name not in TRL_BATCH_SIZE_FLAGS}
    if not implied:
        return from_flags

    values = from_flags.flag_values()
    chosen = {name for name in given if values[name] not in (None, "auto")}
    filled_in = {name: value for name, value in implied.items() if name not in chosen}
    with warnings.catch_warnings(action="ignore"):  # they were given for `from_flags` already
        merged = Settings.from_flags(with_defaults | filled_in, groups)
    for name in sorted(chosen & implied.keys()):
        if not _same(values[name], implied[name]) and os.environ.get("RANK", "0") == "0":
            warnings.warn(f"--{name} {values[name]} overrides the launch config's {implied[name]}.", stacklevel=3)

    uses_zero = merged.sharder.sharding.startswith("zero")
    if uses_zero or ("deepspeed" in chosen and implied["sharding"] != "ddp"):
        return merged
    # The JSON has set its flags, and there is no DeepSpeed engine for the rest of it.
    return replace(merged, sharder=replace(merged.sharder, deepspeed=None))


def _same(value: Any, implied: Any) -> bool:
    try:
        return float(value) == float(implied)
    except (TypeError, ValueError):
        return value == implied
