"""The files in `output_dir`. The first rank writes them all, so the nodes need no shared file system."""

from __future__ import annotations

import json
import math
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from algos.config.file import is_written_config, write_config
from algos.config.settings import Settings
from rollout import Group
from sharding import Sharder, UserError
from sharding.launch.ranks import Ranks

CHECKPOINT_FORMAT = 0  # a model and its tokenizer, with no state to resume from
_CONFIG = "config.yaml"
_MARKER = "policy_zoo.json"
_LOGS = ("metrics.jsonl", "completions.jsonl")
_MODEL_FILES = (
    *("config.json", "model*.safetensors*", "adapter_config.json", "adapter_model.safetensors"),
    *("tokenizer*.json", "chat_template.jinja", "special_tokens_map.json", "added_tokens.json"),
)


def default_folder(name: str) -> str:
    """The random ending keeps apart runs that start in the same second."""
    return f"runs/{name.lower()}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def _finite(row: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in row.items()}


class Outputs:
    def __init__(self, folder: Path, overwrite: bool, sources: Iterable[str], ranks: Ranks) -> None:
        """Checks the folder, but leaves it as it is. `sources` name the starting model and an adapter's base."""
        self.folder = folder
        self.metrics: list[dict[str, Any]] = []
        self._ranks = ranks
        ranks.on_first(lambda: self._check(overwrite, sources))

    def _check(self, overwrite: bool, sources: Iterable[str]) -> None:
        folder = self.folder
        existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise UserError(f"Cannot write --output_dir {folder}: {existing} is not a writable folder. Give another.")
        self._checkpoints = self._files(["checkpoint-*"])
        replaced = [path.resolve() for path in (folder, *self._checkpoints)]
        for source in sources:
            if source and Path(source).resolve() in replaced:
                raise UserError(
                    f"--output_dir {folder} would replace {source}, the model that training starts from. Give another."
                )
        if foreign := [path for path in self._checkpoints if not (path / _MARKER).exists()]:
            raise UserError(f"{foreign[0]} was not written by policy-zoo. Move it, or give another --output_dir.")
        # A config of ours on its own is from a run that failed before its first step.
        configs = [path for path in self._files([_CONFIG]) if not is_written_config(path)]
        if not overwrite and (found := self._checkpoints + self._files(_LOGS + _MODEL_FILES) + configs):
            raise UserError(
                f"{folder} holds an earlier run, or at least its {found[0].name}. "
                "Give another --output_dir, or --overwrite_output_dir."
            )

    def begin(self, algorithm: Any, settings: Settings) -> None:
        """Make the folder, and clear an earlier run's logs and checkpoints. Its model stays until there's a new one."""
        self._ranks.on_first(self._clear)
        self._ranks.on_first(lambda: write_config(self.folder / _CONFIG, algorithm, settings))

    def _clear(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot make --output_dir {self.folder}: {error.strerror}. Give another.") from error
        for path in self._files(_LOGS):
            path.unlink()
        for path in self._checkpoints:
            shutil.rmtree(path)

    def log_metrics(self, row: dict[str, Any]) -> None:
        self.metrics.append(_finite(row))
        self._append("metrics.jsonl", self.metrics[-1:])

    def log_completions(self, step: int, groups: Sequence[Group]) -> None:
        rows = [
            {
                "step": step,
                "prompt": group.prompt,
                "completion": sample.text,
                "prompt_ids": group.prompt_ids,
                "completion_ids": sample.ids,
                "reward": sample.reward,
                "advantage": sample.advantage,
                "rewards": sample.scores,
            }
            | ({"extras": _finite(sample.extras)} if sample.extras else {})
            for group in groups
            for sample in group.completions
            if sample.sampling_logps
        ]
        if rows:
            self._append("completions.jsonl", map(_finite, rows))

    def save_checkpoint(self, step: int, sharder: Sharder, tokenizer: Any) -> None:
        """The folder appears only once it is whole."""

        def publish(staged: Path) -> None:
            (staged / _MARKER).write_text(json.dumps({"format_version": CHECKPOINT_FORMAT, "step": step}))
            staged.rename(self.folder / f"checkpoint-{step}")

        self._save(sharder, tokenizer, "float32", publish)

    def save_final(self, sharder: Sharder, tokenizer: Any, dtype: str) -> None:
        def publish(staged: Path) -> None:
            for path in self._files(_MODEL_FILES):  # an earlier adapter or chat template would load with the new model
                path.unlink()
            (staged / "README.md").unlink(missing_ok=True)  # peft's blank model card, which could replace the user's
            shutil.copytree(staged, self.folder, copy_function=os.replace, dirs_exist_ok=True)
            shutil.rmtree(staged)

        self._save(sharder, tokenizer, dtype, publish)

    def _save(self, sharder: Sharder, tokenizer: Any, dtype: str, publish: Callable[[Path], None]) -> None:
        staged = self.folder / ".saving"
        self._ranks.on_first(lambda: shutil.rmtree(staged, ignore_errors=True))
        sharder.save(staged, dtype)
        self._ranks.on_first(lambda: tokenizer.save_pretrained(staged))
        self._ranks.on_first(lambda: publish(staged))

    def _files(self, patterns: Iterable[str]) -> list[Path]:
        return [path for pattern in patterns for path in self.folder.glob(pattern)]

    def _append(self, name: str, rows: Iterable[dict[str, Any]]) -> None:
        def write() -> None:
            with (self.folder / name).open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(row, default=str) + "\n" for row in rows)

        self._ranks.on_first(write)
