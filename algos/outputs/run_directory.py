"""`output_dir`: whether a run may use it, clearing or rewinding it, and writing the final model."""

from __future__ import annotations

import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from algos.outputs.atomic_writes import WriteError, remove_folder, writing
from algos.outputs.checkpoints.manifest import CONFIG, MANIFEST, Checkpoint, DamagedCheckpoint, checkpoint_folders
from algos.outputs.checkpoints.resume import is_same_run, logged_steps
from algos.outputs.config_yaml import RunConfig, is_written_config
from algos.outputs.jsonl_logs import LOG_NAMES, PROGRESS, RESULTS, JsonlLogs
from algos.outputs.options import OutputOptions
from sharding import Ranks, Sharder, UserError

log = logging.getLogger("policy_zoo")

_MODEL_FILE = re.compile(
    r"(adapter_)?(config\.json|model\.safetensors)|model-\d{5}-of-\d{5}\.safetensors|model\.safetensors\.index\.json"
    r"|(tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json|chat_template\.(jinja|json)"
    r"|(processor|preprocessor|video_preprocessor|audio_tokenizer)_config\.json"
)
# It marks a model that is older than the run in its folder, which has overwritten or lengthened the model's own run.
OUTDATED_MODEL = ".outdated_model"
_REMEDY = "Give another --output_dir, or --overwrite_output_dir."


def default_output_dir(algorithm_name: str) -> str:
    """A new folder's name. Its random ending keeps apart runs that start in the same second."""
    return f"runs/{algorithm_name.lower()}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


class RunDirectory:
    """A run's `output_dir`. Every rank makes the calls. Nothing in the folder is changed before `begin`.

    Args:
        options: With its `output_dir` set.
        config: What goes into config.yaml.
        ranks: The run's processes.
        source_models: The names of the models that the run starts from, which it must not overwrite.
        asked_to_resume: Whether `--resume_from_checkpoint` was given.
        resume_from: The checkpoint that was found for it, which may be in another folder.

    Attributes:
        folder: An absolute path, as is that of `resume_from`, since a user's code may change the working directory.
            Nodes may mount it in different places, so ranks send each other only names in it.
        began: When the run first started. It identifies the run across resumes.
        is_shared: Whether every node sees the folder.
        final_files: In rank 0, the final model's files once it is saved.
    """

    def __init__(
        self,
        options: OutputOptions,
        config: RunConfig,
        ranks: Ranks,
        *,
        source_models: Iterable[str],
        asked_to_resume: bool,
        resume_from: Checkpoint | None,
    ) -> None:
        self.options = options
        self.config = config
        self.resume_from = replace(resume_from, folder=resume_from.folder.absolute()) if resume_from else None
        self.folder = Path(options.output_dir or "").expanduser().absolute()
        self.logs = JsonlLogs(self.folder, ranks)
        self.began = resume_from.began if resume_from else ranks.on_first(lambda: datetime.now().isoformat())
        self.is_shared = True
        self.final_files: list[str] = []
        self._ranks = ranks
        self._source_models = {name: Path(name).resolve() for name in source_models if name}
        self._asked_to_resume = asked_to_resume
        self._overwrites = options.overwrite_output_dir
        self._resumes_in_place = (
            resume_from is not None and resume_from.folder.parent.resolve() == self.folder.resolve()
        )
        self._lock = FileLock(self.folder / ".lock", timeout=0)

    def check(self, take_lock: bool) -> None:
        """Refuse a folder in which the run would destroy something. With `take_lock`, also one that is in use."""
        self._ranks.on_first(lambda: self._check(take_lock))

    def require_no_later_steps(self, steps: int) -> None:
        """Refuse to resume a finished run as one of fewer `steps`, whose model would replace the later one."""
        if self._resumes_in_place and not self._overwrites and self._ranks.on_first(self._model_files):
            rows = self.logs.metrics()
            logged = rows[-1]["step"] if rows else 0
            if logged > steps:
                raise UserError(f"{self.folder} holds a run of {logged} steps, and this one has {steps}. {_REMEDY}")

    def begin(self, steps: int, needs_checkpoints: bool) -> None:
        """Clear or rewind the logs and checkpoints. An earlier run's model stays until there is a new one."""
        self.require_no_later_steps(steps)
        marker = self.folder / self._ranks.on_first(self._prepare_folder)
        self.is_shared = all(self._ranks.gather(marker.exists()))
        self._ranks.on_first(marker.unlink)
        if not self.is_shared:
            problem = (
                f"Not every node sees {self.options.output_dir}, and each rank writes its own shard of a checkpoint."
            )
            if needs_checkpoints:
                raise UserError(f"{problem} Give an --output_dir that they share, or --save_steps 0.")
            log.warning("%s If the run fails, there will be none.", problem)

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

    def save_final_model(self, sharder: Sharder, tokenizer: Any) -> None:
        """Write the policy, or its adapter, and the tokenizer, in place of any earlier model."""
        with self.staging() as staged:
            sharder.save(staged, self.options.save_dtype)
            self._ranks.on_first(lambda: self._publish_model(staged, tokenizer))

    def save_tokenizer(self, tokenizer: Any, folder: Path) -> None:
        """Add the tokenizer to the model's files in `folder`. Only rank 0 calls this."""
        tokenizer.save_pretrained(folder)
        if self.config.values.get("chat_template"):
            # A processor would take the starting model's template from this file, and not the one that was trained on.
            (folder / "chat_template.json").unlink(missing_ok=True)

    def close(self) -> None:
        """Let another run have the folder."""
        self._lock.release()

    def _require_writable(self, take_lock: bool) -> None:
        folder = self.folder
        nearest_existing = next(path for path in (folder, *folder.parents) if path.exists())
        if not nearest_existing.is_dir() or not os.access(nearest_existing, os.W_OK):
            raise UserError(
                f"Cannot write --output_dir {folder}: {nearest_existing} is not a writable folder. Give another."
            )
        if take_lock and Path(self._lock.lock_file).exists():
            self._acquire_lock()

    def _check(self, take_lock: bool) -> None:
        self._require_writable(take_lock)
        folder = self.folder
        replaced = [path.resolve() for path in (folder, *self._files("checkpoint-*"))]
        for source, path in self._source_models.items():
            if path in replaced:
                raise UserError(
                    f"--output_dir {folder} would replace {source}, a model that the run starts from. Give another."
                )
        if self.resume_from and self._resumes_in_place:
            self._check_resume_in_place(self.resume_from)
        else:
            self._check_new_run()

    def _check_resume_in_place(self, checkpoint: Checkpoint) -> None:
        if self._overwrites:
            return
        found = self._files(CONFIG, *LOG_NAMES) + self._model_files()
        if found and not is_written_config(self.folder / CONFIG, self.began):
            raise UserError(f"{checkpoint.folder} is beside another run's {found[0].name}. {_REMEDY}")
        for step, folder in reversed(checkpoint_folders(self.folder).items()):
            if step > checkpoint.step:
                with suppress(DamagedCheckpoint):
                    Checkpoint.open(folder).verify()
                    raise UserError(f"Resuming from {checkpoint.folder} would replace {folder}. {_REMEDY}")

    def _check_new_run(self) -> None:
        checkpoints = self._files("checkpoint-*")
        for path in checkpoints:
            if not (path / MANIFEST).exists() and not any(path.glob("tensors-*")):
                raise UserError(f"{path} was not written by policy-zoo. Move it, or give another --output_dir.")

        # A config of ours on its own is from a run that failed before its first step.
        found = [path for path in self._files(CONFIG) if not is_written_config(path)]
        found += self._model_files()
        if not self._restarts():
            found += checkpoints + self._files(*LOG_NAMES)
        if found and not self._overwrites:
            message = f"{self.folder} holds an earlier run, or at least its {found[0].name}. {_REMEDY}"
            if checkpoints and not self._asked_to_resume:
                message += " --resume_from_checkpoint goes on with it."
            raise UserError(message)

    def _restarts(self) -> bool:
        """Whether the folder holds this very run, which was asked to resume and has no complete checkpoint yet."""
        path = self.folder / CONFIG
        if self.resume_from or not self._asked_to_resume or not is_written_config(path):
            return False
        return is_same_run(path, self.config)

    def _acquire_lock(self) -> None:
        try:
            if not self._lock.is_locked:
                self._lock.acquire()
        except Timeout:
            raise UserError(f"Another run is using {self.folder}. Wait for it, or give another --output_dir.") from None
        except NotImplementedError:
            log.warning("%s cannot be locked, so nothing keeps a second run out of it.", self.folder)

    def _prepare_folder(self) -> str:
        """Returns the name of a new file, by which the other nodes can tell whether they see the folder."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._acquire_lock()
            self._check(take_lock=True)  # again, now that no other run can come between
            for folder in (*self._outdated_checkpoints(), *self._files(".saving", ".vllm-*")):
                remove_folder(folder)
            if not self._resumes_in_place:
                for path in self.logs.paths:
                    path.unlink()
            if (self.folder / PROGRESS).exists():  # this run replaces an evaluation
                for path in self._files(RESULTS, PROGRESS):
                    path.unlink()
            if self.resume_from:
                written = logged_steps(self.resume_from)
                self.logs.rewind(self.resume_from.folder.parent, self.resume_from.step, written)
            if self._model_files():
                (self.folder / OUTDATED_MODEL).touch()
            self.config.write(self.folder / CONFIG, self.began)
            marker = self.folder / f".{secrets.token_hex(8)}"
            marker.touch()
        except OSError as error:
            raise UserError(f"Cannot write --output_dir {self.folder}: {error.strerror}. Give another.") from error
        return marker.name

    def _outdated_checkpoints(self) -> list[Path]:
        """Without `--overwrite_output_dir`, this run's own damaged checkpoints stay until new ones replace them."""
        folders = checkpoint_folders(self.folder)
        is_this_run = self._resumes_in_place or self._restarts()
        if is_this_run and not self._overwrites:
            return []
        if self.resume_from and self._resumes_in_place:
            return [folder for step, folder in folders.items() if step > self.resume_from.step]
        return list(folders.values())

    def _publish_model(self, staged: Path, tokenizer: Any) -> None:
        self.save_tokenizer(tokenizer, staged)
        for path in self._model_files():  # an earlier adapter or chat template would load with the new model
            path.unlink()
        self.final_files += [str(path.relative_to(staged)) for path in staged.rglob("*") if path.is_file()]
        shutil.copytree(staged, self.folder, copy_function=os.replace, dirs_exist_ok=True)
        (self.folder / OUTDATED_MODEL).unlink(missing_ok=True)

    def _model_files(self) -> list[Path]:
        return [path for path in self._files("*") if _MODEL_FILE.fullmatch(path.name)]

    def _files(self, *patterns: str) -> list[Path]:
        return [path for pattern in patterns for path in self.folder.glob(pattern)]
