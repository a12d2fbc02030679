"""Which LoRA adapters SGLang can load, and the one change that their files need."""

from __future__ import annotations

import json
import math
import secrets
from collections import defaultdict
from pathlib import Path

from sharding import UserError
from sharding.models.adapter_layout import AdapterLayout

# SGLang stacks a layer's q, k and v, and its gate and up. It fills in zeros only for a missing k or up.
_NEEDED_WITH = {
    "q_proj": {"v_proj"},
    "k_proj": {"q_proj", "v_proj"},
    "v_proj": {"q_proj"},
    "up_proj": {"gate_proj"},
}
_OR_MERGED = "or start the server without --enable-lora, so that it gets the adapter merged."


def check_adapter(layout: AdapterLayout) -> None:
    """Raise UserError unless SGLang can run this plain adapter. It would load some of those, and then crash."""
    targets = layout.config.target_modules
    if isinstance(targets, str) and targets != "all-linear":
        raise UserError(f"SGLang takes no regex in --lora_target_modules. Give the modules' names, {_OR_MERGED}")
    adapted: defaultdict[str, set[str]] = defaultdict(set)  # the names of each module's adapted children
    for key in layout.names:
        parent, _, name = key.partition(".lora_")[0].rpartition(".")
        adapted[parent].add(name)
    for names in adapted.values():
        for name in sorted(names):
            missing = sorted(_NEEDED_WITH.get(name, set()) - names)
            if missing:
                raise UserError(
                    f"SGLang cannot run an adapter on {name} without one on {' and '.join(missing)}. Change "
                    f"--lora_target_modules, {_OR_MERGED}"
                )


def fold_rslora_into_alpha(path: Path) -> None:
    """SGLang ignores `use_rslora`, and always scales by alpha / r. Several threads may call this on one file."""
    config = json.loads(path.read_text())
    if config.get("use_rslora"):
        config |= {"use_rslora": False, "lora_alpha": config["lora_alpha"] * math.sqrt(config["r"])}
        draft = path.with_suffix(f".{secrets.token_hex(8)}")
        draft.write_text(json.dumps(config))
        draft.replace(path)
