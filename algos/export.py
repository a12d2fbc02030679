"""Write a run's final model, a checkpoint or an adapter as a Hugging Face model or adapter.

python -m algos.export SOURCE FOLDER [--merge]
"""

from __future__ import annotations

import argparse
import logging
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from algos.outputs.atomic_writes import writing
from algos.outputs.checkpoints.manifest import CONFIG, MANIFEST, STATE, Checkpoint, checkpoint_folders, find_checkpoint
from algos.outputs.exit_status import short_errors
from sharding import UserError, checked_init_kwargs, first_line, printable, trusting_remote_code

log = logging.getLogger("policy_zoo")

_NOT_COPIED = (CONFIG, STATE, "config.json", "adapter_config.json", "adapter_keys.json", "source_model.json")
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors", "adapter_model.bin")


def export(
    source: Path, folder: Path, merge: bool = False, dtype: str = "float32", trust_remote_code: bool = False
) -> None:
    """Write a model in the form that `from_pretrained` loads.

    Args:
        source: The folder of a checkpoint, of an adapter or of a run. A finished run gives its final model, and any
            other its newest intact checkpoint.
        folder: A new or empty folder.
        merge: Merge a LoRA adapter into its base.
        dtype: The name of the torch dtype to write.
        trust_remote_code: Let the model run the code that came with it. The run's own setting is not enough.
    """
    if not source.is_dir():
        raise UserError(f"There is no folder {source}. Give a run's, a checkpoint's or an adapter's.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder. Give another.")

    from algos.outputs.terminal import terminal_logging  # these import transformers and torch
    from sharding import export_model

    parent = folder.absolute().parent
    with terminal_logging(rank=0), writing(folder), trusting_remote_code(trust_remote_code):
        checkpoint = _checkpoint_to_export(source)
        if not trust_remote_code:
            _refuse_without_its_code(checkpoint.folder if checkpoint else source, merge)
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent, prefix=".exporting") as scratch:
            staged = Path(scratch) / "model"
            staged.mkdir()
            if checkpoint:
                _write(checkpoint, staged, merge, dtype)
            else:
                export_model(source, staged, merge=merge, dtype=dtype, base_kwargs=_base_kwargs(source))
            folder.mkdir(exist_ok=True)
            for path in staged.iterdir():
                shutil.move(path, folder)
    exported = f"Step {checkpoint.step}" if checkpoint else f"The final model of {source}"
    print(printable(f"{exported} is in {folder}."))


def _checkpoint_to_export(source: Path) -> Checkpoint | None:
    """None if `source` holds a model or an adapter, which is then the one to export."""
    from algos.outputs.run_directory import OUTDATED_MODEL

    has_checkpoints = bool(checkpoint_folders(source))
    if any((source / name).exists() for name in _WEIGHT_FILES):
        if not (source / OUTDATED_MODEL).exists():
            return None
        log.warning("The run in %s has not finished. The model there is from before it last started.", source)
        return find_checkpoint(source) if has_checkpoints else None
    if has_checkpoints:
        log.info("%s holds no final model, so its newest checkpoint is exported.", source)
    elif not (source / MANIFEST).exists() and not (source / STATE).exists():
        raise UserError(f"{source} holds no model, adapter or checkpoint. Give a folder that does.")
    return find_checkpoint(source)


def _run_flags(folder: Path) -> dict[str, Any]:
    """The flags of the run that wrote `folder`, if one did. Its `model_init_kwargs` is always a mapping."""
    try:
        flags = dict(yaml.safe_load((folder / CONFIG).read_bytes())) if (folder / CONFIG).is_file() else {}
        return flags | {"model_init_kwargs": dict(flags.get("model_init_kwargs") or {})}
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read {folder / CONFIG}: {first_line(error)}\nRestore that file.") from error


def _refuse_without_its_code(folder: Path, merge: bool) -> None:
    """Without trust, transformers would use its own class for the architecture, and drop the weights that it lacks."""
    from sharding import offers_remote_code  # it imports torch

    only_copies_adapter = (folder / "adapter_config.json").is_file() and not merge
    if only_copies_adapter:
        return
    flags = _run_flags(folder)
    was_trusted = flags.get("trust_remote_code") or flags["model_init_kwargs"].get("trust_remote_code")
    if was_trusted and offers_remote_code(str(folder)):
        raise UserError(f"{folder} was trained with its model's own code. If you trust it, give --trust_remote_code.")


def _base_kwargs(folder: Path) -> dict[str, Any]:
    """The `--model_init_kwargs` of the run that wrote the adapter in `folder`, as an adapter's files lack them."""
    if not (folder / "adapter_config.json").is_file():
        return {}
    given = _run_flags(folder)["model_init_kwargs"]
    given.pop("trust_remote_code", None)  # only this command's user can give that
    return checked_init_kwargs(given, f"model_init_kwargs in {folder / CONFIG}") or {}


def _write(checkpoint: Checkpoint, folder: Path, merge: bool, dtype: str) -> None:
    from sharding import export_checkpoint  # it imports torch

    export_checkpoint(
        checkpoint.folder,
        checkpoint.tensor_files,
        checkpoint.shapes,
        folder,
        is_adapter="adapter_config.json" in checkpoint.files,
        merge=merge,
        dtype=dtype,
        base_kwargs=_base_kwargs(checkpoint.folder),
    )
    for name in checkpoint.files:  # the tokenizer, the generation config and the processor
        if name not in _NOT_COPIED and not name.endswith(".safetensors"):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(checkpoint.folder / name, folder / name)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run `export` as a command, with `arguments` or else those of the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "checkpoint", type=Path, metavar="source", help="the folder of a run, a checkpoint or an adapter"
    )
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument("--merge", action="store_true", help="merge a LoRA adapter into its base")
    parser.add_argument(
        "--save_dtype",
        "--save-dtype",
        choices=["float32", "bfloat16", "float16"],
        default="float32",
        help="the dtype to write, by default float32",
    )
    parser.add_argument(
        "--trust_remote_code", "--trust-remote-code", action="store_true", help="let the model run its own code"
    )
    given = parser.parse_args(arguments)
    with short_errors():
        source = given.checkpoint.expanduser()
        export(source, given.folder.expanduser(), given.merge, given.save_dtype, given.trust_remote_code)


if __name__ == "__main__":
    main()
