"""Finding the checkpoint to resume from, and making sure that it is this run's."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from algos.checkpoints.checkpoint import CONFIG, Checkpoint, Damaged, find, newest
from algos.config import settings as flags
from algos.config.file import config_values
from sharding import UserError

log = logging.getLogger("policy_zoo")

_NEW_RUN = "For a new run from its weights, export it with python -m algos.export."
# Beside the algorithm's own, these give the stored state its meaning.
_FIXED = (
    *("seed", "prompts_per_step", "shuffle_dataset", "eval_fraction", "optim", "sync_ref_model", "load_in_4bit"),
    *("lora_r", "lora_alpha", "lora_target_modules"),
)
_BEARING = (
    *(item.name for item in fields(flags.Training)),
    "model_name_or_path",
    *("reward_funcs", "reward_weights", "reward_kwargs", "ref_model_sync_steps", "ref_model_mixup_alpha"),
)


def find_start(settings: flags.Settings) -> Checkpoint | None:
    asked = settings.resume_from_checkpoint
    if not isinstance(asked, bool | None):
        return find(Path(asked).expanduser())
    found = newest(Path(settings.output_dir).expanduser()) if asked and settings.output_dir else None
    if asked and not found:
        log.info("%s has no whole checkpoint, so the run starts afresh.", settings.output_dir)
    return found


def changes(config: Path, algorithm: Any, settings: flags.Settings, names: tuple[str, ...] = ()) -> Iterator[str]:
    """Those since `config` was written, in `names` or else in what cannot change. A newer flag is no change."""
    try:
        before, now = dict(yaml.safe_load(config.read_bytes())), config_values(algorithm, settings)
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise Damaged(config.parent, f"its {config.name} cannot be read") from error
    if before.get("algorithm") != now["algorithm"]:
        yield f"the algorithm was {before.get('algorithm')} and is now {now['algorithm']}"
        return
    own = (item.name for item in fields(algorithm))
    fixed = [name for name in own if not name.endswith(("_column", "_eval")) and name != "precompute_ref_log_probs"]
    for name in names or (*fixed, *_FIXED):
        if before.get(name, now[name]) != now[name]:
            yield f"--{name} was {before[name]} and is now {now[name]}"


def require_same_run(checkpoint: Checkpoint, algorithm: Any, settings: flags.Settings, data: str, steps: int) -> None:
    config = checkpoint.folder / CONFIG
    found = list(changes(config, algorithm, settings))
    if not found and checkpoint.data != data:
        found = ["the data set has changed: its rows, their order, or their tokens under the tokenizer and template"]
    if found:
        raise UserError(f"Cannot resume from {checkpoint.folder}, as {'; '.join(found)}. Undo that. {_NEW_RUN}")
    if checkpoint.step > steps:
        raise UserError(f"{checkpoint.folder} is beyond this run's {steps} steps. Raise --max_steps.")
    for change in changes(config, algorithm, settings, _BEARING):
        log.warning("The run goes on differently from its checkpoint, as %s.", change)


def require_same_model(checkpoint: Checkpoint, shapes: dict[str, list[int]], start: str) -> None:
    if names := [name for name in shapes | checkpoint.shapes if shapes.get(name) != checkpoint.shapes.get(name)]:
        raise UserError(
            f"{checkpoint.folder} is of another model: {names[0]} has the shape {checkpoint.shapes.get(names[0])} "
            f"there and {shapes.get(names[0])} here. Give the run's own --model and LoRA flags."
        )
    if start != checkpoint.start:
        raise UserError(
            f"The reference or the adapter's base is not the one that {checkpoint.folder} was trained with. Give "
            "--model and --ref_model as they were when the run began; a model object has been trained in place."
        )
