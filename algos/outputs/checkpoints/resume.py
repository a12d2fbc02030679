"""Finding the checkpoint to resume from, and making sure that it belongs to this run."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from algos.outputs.checkpoints.manifest import (
    CONFIG,
    Checkpoint,
    DamagedCheckpoint,
    checkpoint_folders,
    find_checkpoint,
    newest_checkpoint,
)
from algos.outputs.config_yaml import RunConfig, algorithm_of
from algos.outputs.jsonl_logs import COMPLETIONS, METRICS
from sharding import UserError

log = logging.getLogger("policy_zoo")

_NEW_RUN = "For a new run from its weights, export it with python -m algos.export."
# A resume is refused if one of these, or of the algorithm's flags, has changed: they give the stored state its meaning.
_MUST_NOT_CHANGE = (
    *("seed", "prompts_per_step", "shuffle_dataset", "eval_fraction", "optim", "sync_ref_model", "load_in_4bit"),
    *("lora_r", "lora_alpha", "lora_target_modules"),
)
# A resume warns if one of these has changed: the run can go on, but not as it would have.
_CHANGES_THE_RESULT = (
    *("max_steps", "num_train_epochs", "learning_rate", "lr_scheduler_type", "warmup_steps"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay", "max_grad_norm", "router_aux_loss_coef"),
    *("model_name_or_path", "reward_funcs", "reward_weights", "reward_kwargs"),
    *("ref_model_sync_steps", "ref_model_mixup_alpha", "critic_learning_rate"),
)
# The algorithm's flags that change no sample and no update.
_MAY_CHANGE = ("precompute_ref_log_probs", "pass_at", "pass_reward", "pass_threshold", "eval_temperature")
# An evaluation's saved samples and scores depend on these, besides the algorithm's flags, the rows and the weights.
_FIXED_IN_AN_EVALUATION = (
    *("seed", "eval_fraction", "test_split_size", "num_generations_eval", "bf16", "load_in_4bit"),
    *("reward_funcs", "reward_weights", "reward_kwargs", "reward_model_label", "eval_temperature"),
)


def find_resume_checkpoint(asked: str | bool | None, output_dir: str | None) -> Checkpoint | None:
    """The checkpoint that `--resume_from_checkpoint` asks for: a path, or True for the newest in `output_dir`."""
    if isinstance(asked, str):
        return find_checkpoint(Path(asked).expanduser())
    if not (asked and output_dir):
        return None
    run = Path(output_dir).expanduser()
    checkpoint = newest_checkpoint(run)
    if checkpoint is None and any(map(_has_all_of_its_files, checkpoint_folders(run).values())):
        # It was written in full and has been damaged since. Starting afresh would replace the run's logs.
        raise UserError(f"Every checkpoint in {run} is damaged. Restore one, or delete them to start afresh.")
    if checkpoint is None:
        log.info("%s has no complete checkpoint, so the run starts afresh.", output_dir)
    return checkpoint


def _has_all_of_its_files(folder: Path) -> bool:
    with suppress(DamagedCheckpoint):
        Checkpoint.open(folder)
        return True
    return False


def logged_steps(checkpoint: Checkpoint) -> Mapping[str, Mapping[str, int | None]]:
    """For each log, the steps that it held when `checkpoint` was saved, with their checksums.

    Format 1 did not record them, so its steps follow from its settings, and have None for a checksum.
    """
    if checkpoint.format_version > 1:
        return checkpoint.log_checksums
    flags = _read_flags(checkpoint.folder / CONFIG)
    steps = {METRICS: range(1, checkpoint.step + 1)}
    if flags.get("log_completions") and (checkpoint.folder.parent / COMPLETIONS).exists():
        interval = flags.get("num_iterations", 1) * flags.get("log_completions_steps", 1)
        steps[COMPLETIONS] = range(1, checkpoint.step + 1, interval)
    return {name: dict.fromkeys(map(str, numbers)) for name, numbers in steps.items()}


def is_same_run(path: Path, config: RunConfig) -> bool:
    """Whether the config.yaml at `path` is of the run that `config` describes, on the same model and data set."""
    return not _changes(path, config, [*_fixed_flags(config), "model_name_or_path", "dataset_name", "datasets"])


def require_same_run(checkpoint: Checkpoint, config: RunConfig, data_fingerprint: str, steps: int) -> None:
    """Refuse a checkpoint of other settings or data, or one beyond the run's `steps`. Warn of lesser changes."""
    path = checkpoint.folder / CONFIG
    changes = _changes(path, config, _fixed_flags(config))
    if not changes and checkpoint.data_fingerprint != data_fingerprint:
        changes = ["the data set has changed: its rows, their order, or their tokens under the tokenizer and template"]
    if changes:
        raise UserError(f"Cannot resume from {checkpoint.folder}, as {'; '.join(changes)}. Undo that. {_NEW_RUN}")
    if checkpoint.step > steps:
        raise UserError(f"{checkpoint.folder} is beyond this run's {steps} steps. Raise --max_steps.")
    for change in _changes(path, config, _CHANGES_THE_RESULT):
        log.warning("The run goes on differently from its checkpoint, as %s.", change)


def require_same_evaluation(path: Path, config: RunConfig) -> None:
    """Refuse to go on with the evaluation whose config.yaml is at `path`, if `config` would sample or score anew."""
    names = dict.fromkeys([*_fixed_flags(config), *_FIXED_IN_AN_EVALUATION])
    changes = _changes(path, config, [name for name in names if name in config.values])
    if changes:
        raise UserError(
            f"Cannot resume the evaluation in {path.parent}, as {'; '.join(changes)}. Undo that, or give another "
            "--output_dir."
        )


def require_same_shapes(checkpoint: Checkpoint, shapes: dict[str, list[int]]) -> None:
    """Refuse a checkpoint whose weights have other `shapes`."""
    for name in shapes | checkpoint.shapes:
        if shapes.get(name) != checkpoint.shapes.get(name):
            raise UserError(
                f"{checkpoint.folder} is of another model: {name} has the shape {checkpoint.shapes.get(name)} "
                f"there and {shapes.get(name)} here. Give the run's own --model and LoRA flags."
            )


def require_same_model(checkpoint: Checkpoint, shapes: dict[str, list[int]], frozen_fingerprint: str) -> None:
    """Refuse a checkpoint whose weights have other `shapes`, or that was trained beside other frozen weights."""
    require_same_shapes(checkpoint, shapes)
    if frozen_fingerprint != checkpoint.frozen_fingerprint:
        raise UserError(
            f"A frozen model, such as the reference, a teacher or an adapter's base, is not the one that "
            f"{checkpoint.folder} was trained with. Give --model, --ref_model and any other as they were when the run "
            "began; a model object has been trained in place."
        )


def _fixed_flags(config: RunConfig) -> list[str]:
    """A flag that names a column is left out, as the data's fingerprint covers it. So is one for evaluation alone."""
    of_algorithm = [
        name
        for name in config.algorithm_flags
        if not name.endswith(("_column", "_eval")) and name not in (*_MAY_CHANGE, *_CHANGES_THE_RESULT)
    ]
    return [*of_algorithm, *_MUST_NOT_CHANGE]


def _read_flags(path: Path) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load(path.read_bytes()))
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise DamagedCheckpoint(path.parent, f"its {path.name} cannot be read") from error


def _changes(path: Path, config: RunConfig, names: Iterable[str]) -> list[str]:
    """How the flags `names` differ from the config.yaml at `path`. A flag that is newer than the file is no change."""
    before = _read_flags(path)
    now = config.values
    if algorithm_of(before) != algorithm_of(now):
        return [f"the algorithm was {algorithm_of(before)} and is now {algorithm_of(now)}"]
    changed = [name for name in names if name in before and name in now and before[name] != now[name]]
    return [f"--{name} was {before[name]} and is now {now[name]}" for name in changed]
