"""Write a checkpoint as a Hugging Face model or adapter: python -m algos.export CHECKPOINT FOLDER [--merge]"""

from __future__ import annotations

import argparse
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from algos.outputs.atomic_writes import writing
from algos.outputs.checkpoints.manifest import CONFIG, STATE, Checkpoint, find_checkpoint
from algos.outputs.exit_status import short_errors
from sharding import UserError

_NOT_COPIED = (CONFIG, STATE, "config.json", "adapter_config.json")


def export(source: Path, folder: Path, merge: bool = False, dtype: str = "float32") -> None:
    """Write a checkpoint in the form that `from_pretrained` loads.

    Args:
        source: A checkpoint's folder, or a run's for its newest checkpoint.
        folder: A new or empty folder.
        merge: Merge a LoRA adapter into its base.
        dtype: The name of the torch dtype to write.
    """
    checkpoint = find_checkpoint(source)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder. Give another.")

    from algos.outputs.terminal import terminal_logging  # it imports transformers

    parent = folder.absolute().parent
    with terminal_logging(rank=0), writing(folder):
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent, prefix=".exporting") as scratch:
            staged = Path(scratch) / "model"
            staged.mkdir()
            _write(checkpoint, staged, merge, dtype)
            folder.mkdir(exist_ok=True)
            for path in staged.iterdir():
                shutil.move(path, folder)
    print(f"Step {checkpoint.step} is in {folder}.")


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
    )
    for name in checkpoint.files:  # the tokenizer, and the generation config
        if name not in _NOT_COPIED and not name.endswith(".safetensors"):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(checkpoint.folder / name, folder / name)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run `export` as a command, with `arguments` or else those of the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a checkpoint's folder, or a run's for its newest")
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument("--merge", action="store_true", help="merge a LoRA adapter into its base")
    parser.add_argument(
        "--save_dtype",
        "--save-dtype",
        choices=["float32", "bfloat16", "float16"],
        default="float32",
        help="the dtype to write, by default float32",
    )
    given = parser.parse_args(arguments)
    with short_errors():
        export(given.checkpoint.expanduser(), given.folder.expanduser(), given.merge, given.save_dtype)


if __name__ == "__main__":
    main()
