"""`output_dir`: whether a run may have it, and the final model."""

from __future__ import annotations

import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from algos.checkpoints.checkpoint import CONFIG, MANIFEST, Checkpoint, checkpoint_folders, newest
from algos.checkpoints.resume import changes
from algos.config.file import is_written_config, write_config
from algos.config.settings import Settings
from algos.files import logs
from algos.files.disk import WriteError, remove, writing
from sharding import Sharder, UserError
from sharding.launch.ranks import Ranks

log = logging.getLogger("policy_zoo")

_MODEL_FILE = re.compile(
    r"(adapter_)?(config\.json|model\.safetensors)|model-\d{5}-of-\d{5}\.safetensors|model\.safetensors\.index\.json"
    r"|(tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json|chat_template\.jinja"
)
_OTHER = "Give another --output_dir, or --overwrite_output_dir."


def default_folder(name: str) -> str:
    """The random ending keeps apart runs that start in the same second."""
    return f"runs/{name.lower()}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


class Outputs:
    """Every rank makes the calls. Nothing is changed before `begin`."""

    def __init__(self, algorithm: Any, settings: Settings, start: Checkpoint | None, ranks: Ranks) -> None:
        self.algorithm, self.settings, self.start, self._ranks = algorithm, settings, start, ranks
        self.folder = Path(settings.output_dir or "").expanduser()
        self.logs = logs.Logs(self.folder, ranks)
        self.began = start.began if start else ranks.on_first(lambda: datetime.now().isoformat())
        self.is_shared = True  # among the nodes
        self.final_files: list[str] = []  # in the first rank, once the model is saved
        self._continues = start is not None and start.folder.parent.resolve() == self.folder.resolve()
        self._lock = FileLock(self.folder / ".lock", timeout=0)

    def check(self, sources: Iterable[str]) -> None:
        """`sources` name the models that the run starts from."""
        self._sources = [source for source in sources if source]
        self._ranks.on_first(self._check)

    def _check(self) -> None:
        folder = self.folder
        existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise UserError(f"Cannot write --output_dir {folder}: {existing} is not a writable folder. Give another.")
        if Path(self._lock.lock_file).exists() and not self.settings.check:
            self._acquire()
        checkpoints = self._files(["checkpoint-*"])
        replaced = [path.resolve() for path in (folder, *checkpoints)]
        for source in self._sources:
            if Path(source).resolve() in replaced:
                raise UserError(
                    f"--output_dir {folder} would replace {source}, the model that training starts from. Give another."
                )
        if self.start and self._continues:
            found = self._files([CONFIG, *logs.NAMES]) + self._model_files()
            if found and not (is_written_config(folder / CONFIG, self.began) or self.settings.overwrite_output_dir):
                raise UserError(f"{self.start.folder} is beside another run's {found[0].name}. {_OTHER}")
            if not self.settings.overwrite_output_dir and (last := newest(folder)) and last.step > self.start.step:
                raise UserError(f"Resuming from {self.start.folder} would replace {last.folder}. {_OTHER}")
            return
        foreign = [path for path in checkpoints if not (path / MANIFEST).exists() and not any(path.glob("tensors-*"))]
        if foreign:
            raise UserError(f"{foreign[0]} was not written by policy-zoo. Move it, or give another --output_dir.")
        # A config of ours on its own is from a run that failed before its first step.
        configs = [path for path in self._files([CONFIG]) if not is_written_config(path)]
        found = configs + self._model_files() + ([] if self._restarts() else checkpoints + self._files(logs.NAMES))
        if found and not self.settings.overwrite_output_dir:
            raise UserError(
                f"{folder} holds an earlier run, or at least its {found[0].name}. {_OTHER}"
                + " --resume_from_checkpoint goes on with it."
                * bool(checkpoints and not self.settings.resume_from_checkpoint)
            )

    def _restarts(self) -> bool:
        """Whether this very run was asked to resume, and had not come to a whole checkpoint."""
        config = self.folder / CONFIG
        if self.start or not self.settings.resume_from_checkpoint or not is_written_config(config):
            return False
        named = ("model_name_or_path", "dataset_name")
        return not any(any(changes(config, self.algorithm, self.settings, names)) for names in ((), named))

    def _acquire(self) -> None:
        try:
            if not self._lock.is_locked:
                self._lock.acquire()
        except Timeout:
            raise UserError(f"Another run is using {self.folder}. Wait for it, or give another --output_dir.") from None
        except NotImplementedError:
            log.warning("%s cannot be locked, so nothing keeps a second run out of it.", self.folder)

    def begin(self, steps: int, needs_checkpoints: bool) -> None:
        """Clear or rewind the logs and checkpoints. An earlier run's model stays until there is a new one."""
        if self._continues and not self.settings.overwrite_output_dir and self._ranks.on_first(self._model_files):
            logged = max((row["step"] for row in self.logs.metrics()), default=0)
            if logged > steps:
                raise UserError(f"{self.folder} holds a run of {logged} steps, and this one has {steps}. {_OTHER}")
        mark = self._ranks.on_first(self._begin)
        self.is_shared = all(self._ranks.gather(mark.exists()))
        self._ranks.on_first(mark.unlink)
        if not self.is_shared:
            problem = f"Not every node sees {self.folder}, and each rank writes its own part of a checkpoint."
            if needs_checkpoints:
                raise UserError(f"{problem} Give an --output_dir that they share, or --save_steps 0.")
            log.warning("%s If the run fails, there will be none.", problem)

    def _begin(self) -> Path:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._acquire()
            self._check()  # again, now that no other run can come between
            keeps = self._restarts() and not self.settings.overwrite_output_dir  # damaged ones, until they are replaced
            for step, folder in checkpoint_folders(self.folder).items():
                is_later = self.start and step > self.start.step and self.settings.overwrite_output_dir
                if is_later if self._continues else not keeps:
                    remove(folder)
            for path in self._files([".saving", ".vllm-*"]):
                remove(path)
            for path in [] if self._continues else self.logs.paths:
                path.unlink()
            if self.start:
                self.logs.rewind(self.start.folder.parent, self.start.step)
            write_config(self.folder / CONFIG, self.algorithm, self.settings, self.began)
            (mark := self.folder / f".{secrets.token_hex(8)}").touch()
        except OSError as error:
            raise UserError(f"Cannot write --output_dir {self.folder}: {error.strerror}. Give another.") from error
        return mark

    def close(self) -> None:
        self._lock.release()

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder for files that must not be seen half written."""
        staged = self.folder / ".saving"
        try:
            with writing(self.folder):
                self._ranks.on_first(staged.mkdir)
                yield staged
        except WriteError as error:
            if error.__cause__ and self._ranks.all_raised(error.__cause__):
                self._ranks.shared(error)
            raise
        finally:
            if self._ranks.rank == 0:
                shutil.rmtree(staged, ignore_errors=True)

    def save_final(self, sharder: Sharder, tokenizer: Any) -> None:
        def publish() -> None:
            tokenizer.save_pretrained(staged)
            for path in self._model_files():  # an earlier adapter or chat template would load with the new model
                path.unlink()
            (staged / "README.md").unlink(missing_ok=True)  # peft's blank model card
            self.final_files += [str(path.relative_to(staged)) for path in staged.rglob("*") if path.is_file()]
            shutil.copytree(staged, self.folder, copy_function=os.replace, dirs_exist_ok=True)

        with self.staging() as staged:
            sharder.save(staged, self.settings.save_dtype)
            self._ranks.on_first(publish)

    def _model_files(self) -> list[Path]:
        return [path for path in self._files(["*"]) if _MODEL_FILE.fullmatch(path.name)]

    def _files(self, patterns: Iterable[str]) -> list[Path]:
        return [path for pattern in patterns for path in self.folder.glob(pattern)]
