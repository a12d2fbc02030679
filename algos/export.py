"""Write a checkpoint as a Hugging Face model or adapter: python -m algos.export CHECKPOINT FOLDER [--merge]"""

from __future__ import annotations

import argparse
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from algos.checkpoints.checkpoint import CONFIG, STATE, find
from algos.config.cli import short_errors
from sharding import UserError

_REWRITTEN = (CONFIG, STATE, "config.json", "adapter_config.json")


def export(source: Path, folder: Path, merge: bool = False, dtype: str = "float32") -> None:
    checkpoint = find(source)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder. Give another.")

    from algos.files.disk import writing
    from algos.loop.terminal import terminal
    from sharding.state import export
    from sharding.state.files import Stored

    stored = Stored(checkpoint.tensor_files)
    with terminal(0), writing(folder):
        folder.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.absolute().parent, prefix=".exporting") as scratch:
            (staged := Path(scratch) / "model").mkdir()
            if "adapter_config.json" not in checkpoint.files:
                export.export_model(checkpoint.folder, stored, staged, dtype)
            else:
                write = export.export_merged if merge else export.export_adapter
                write(checkpoint.folder, stored, checkpoint.shapes, staged, dtype)
            for name in checkpoint.files:  # the tokenizer, and the generation settings
                if name not in _REWRITTEN and not name.endswith(".safetensors"):
                    (staged / name).parent.mkdir(exist_ok=True)
                    shutil.copyfile(checkpoint.folder / name, staged / name)
            folder.mkdir(exist_ok=True)
            for path in staged.iterdir():
                shutil.move(path, folder)
    print(f"Step {checkpoint.step} is in {folder}.")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a checkpoint's folder, or a run's for its newest")
    parser.add_argument("folder", type=Path, help="a new or empty one")
    parser.add_argument("--merge", action="store_true", help="merge a LoRA adapter into its base")
    parser.add_argument("--save_dtype", "--save-dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    given = parser.parse_args(arguments)
    with short_errors():
        export(given.checkpoint.expanduser(), given.folder.expanduser(), given.merge, given.save_dtype)


if __name__ == "__main__":
    main()
