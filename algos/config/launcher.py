"""Settings that come from an accelerate config or a DeepSpeed JSON. Flags override them."""

from __future__ import annotations

import os
import warnings
from typing import Any

from algos.config.settings import TRL_STEP_SIZE, Settings
from sharding.launch.environment import implied_settings


def settings_for_launch(given: dict[str, Any]) -> Settings:
    own = Settings(**given)
    implied = implied_settings(own.deepspeed)
    if own.prompts_per_step:
        implied = {name: value for name, value in implied.items() if name not in TRL_STEP_SIZE}
    if not implied:
        return own
    with warnings.catch_warnings(action="ignore"):  # `own` has given them
        chosen = {name for name in given if getattr(own, name) not in (None, "auto")}
        merged = Settings(**given | {name: value for name, value in implied.items() if name not in chosen})
    for name in sorted(chosen & implied.keys()):
        if not _same(getattr(own, name), implied[name]) and os.environ.get("RANK", "0") == "0":
            warnings.warn(f"--{name} {getattr(own, name)} overrides the launch config's {implied[name]}.", stacklevel=3)
    if not merged.sharding.startswith("zero") and ("deepspeed" not in chosen or implied["sharding"] == "ddp"):
        merged.deepspeed = None  # its flags stay, and there is no engine for the rest
    return merged


def _same(value: Any, implied: Any) -> bool:
    try:
        return float(value) == float(implied)
    except (TypeError, ValueError):
        return value == implied
