"""The `output_dir` of a run that only evaluates: its samples, how far it has come, and results.json."""

from __future__ import annotations

import json
import logging
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from typing import Any

from algos.outputs.atomic_writes import WriteError, fsync, remove_folder, replace_own_file
from algos.outputs.checkpoints.manifest import CONFIG
from algos.outputs.checkpoints.resume import require_same_evaluation
from algos.outputs.config_yaml import RunConfig, is_written_config
from algos.outputs.jsonl_logs import COMPLETIONS, METRICS, PROGRESS, RESULTS, completion_row, encode_row, read_rows
from algos.outputs.options import OutputOptions
from algos.outputs.run_directory import RunDirectory
from rollout import Completion, Episode, Group
from sharding import Ranks, UserError

log = logging.getLogger("policy_zoo")

_RESTART = "To start afresh, drop --resume_from_checkpoint and give --overwrite_output_dir."
_OTHER_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "checkpoint-*")


@dataclass(frozen=True, kw_only=True)
class EvaluationProgress:
    """The content of evaluation_state.json. With completions.jsonl, it is all that a resume needs.

    Attributes:
        began: When the evaluation first started, which is the date in its chat template.
        data_fingerprint: A hash of its rows.
        model_fingerprint: A hash of the model's weights.
        log_bytes: How much of completions.jsonl holds whole chunks. Anything after that was cut short.
        log_checksum: The CRC-32 of those bytes.
        counts: What the evaluation has counted so far, and the samples do not tell.
        named_counts: The same for each set, if the sets have names.
    """

    began: str
    data_fingerprint: str = ""
    model_fingerprint: str = ""
    log_bytes: int = 0
    log_checksum: int = 0
    counts: dict[str, Any] = field(default_factory=dict)
    named_counts: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def counts_by_set(self) -> dict[str, dict[str, Any]]:
        """The counts of each set that has saved samples. A single set's name is empty."""
        return {"": self.counts} if self.counts else self.named_counts


class EvaluationDirectory(RunDirectory):
    """It replaces at most an earlier evaluation. The arguments are those of `RunDirectory`.

    Attributes:
        progress: As of the last chunk that was saved.
    """

    def __init__(self, options: OutputOptions, config: RunConfig, ranks: Ranks, *, asked_to_resume: bool) -> None:
        super().__init__(options, config, ranks, source_models=[], asked_to_resume=asked_to_resume, resume_from=None)
        saved = ranks.on_first(self._read_progress) if asked_to_resume else None
        self.progress = saved or EvaluationProgress(began=self.began)
        self.began = self.progress.began
        self._resumes_in_place = saved is not None

    def require_same_data(self, fingerprint: str) -> None:
        """Refuse to resume on rows with another `fingerprint`."""
        if self._resumes_in_place and fingerprint != self.progress.data_fingerprint:
            raise self._cannot_resume("the rows, their order or their tokens have changed")
        self.progress = replace(self.progress, data_fingerprint=fingerprint)

    def start(self, model_fingerprint: str) -> None:
        """Take the folder over for the model with this fingerprint. Clear it, or cut it back to its last chunk."""
        if self._resumes_in_place and model_fingerprint != self.progress.model_fingerprint:
            raise self._cannot_resume("the model's weights have changed")
        self.progress = replace(self.progress, model_fingerprint=model_fingerprint)
        self._ranks.on_first(self._take_over)

    def saved_samples(self) -> Iterator[Completion]:
        """The samples of the chunks that were done before a resume, in order. Every rank has to read as many."""
        if not self.progress.log_bytes:
            return iter(())
        rows = (row for row, _ in read_rows(self.folder / COMPLETIONS))
        samples: list[Completion] = []
        while batch := self._ranks.on_first(lambda: [_sample_of(row) for row in islice(rows, 4096)]):
            samples += batch
        return iter(samples)

    def add_chunk(self, set_name: str, groups: Sequence[Group], counts: dict[str, Any]) -> None:
        """Append a set's `groups` to completions.jsonl, and then record them and the `counts` as done."""

        def write() -> EvaluationProgress:
            lines = b"".join(map(encode_row, _sample_rows(set_name, groups)))
            progress = replace(
                self.progress,
                log_bytes=self.progress.log_bytes + len(lines),
                log_checksum=zlib.crc32(lines, self.progress.log_checksum),
                counts={} if set_name else counts,
                named_counts=self.progress.named_counts | {set_name: counts} if set_name else {},
            )
            try:
                with (self.folder / COMPLETIONS).open("ab") as file:
                    file.write(lines)
                fsync(self.folder / COMPLETIONS)
                self._write_progress(progress)
            except OSError as error:
                raise self._cannot_write(error) from error
            return progress

        self.progress = self._ranks.on_first(write)

    def write_results(self, results: dict[str, Any]) -> None:
        """Write results.json, whose presence shows that the evaluation is complete."""

        def write() -> None:
            try:
                replace_own_file(
                    self.folder / RESULTS, json.dumps(json.loads(encode_row(results)), indent=2) + "\n", ""
                )
            except OSError as error:
                raise self._cannot_write(error) from error

        self._ranks.on_first(write)

    def _check(self, take_lock: bool) -> None:
        self._require_writable(take_lock)
        of_a_model = self._model_files() + self._files(*_OTHER_WEIGHTS)
        has_evaluation = (self.folder / PROGRESS).exists()
        # A config of ours on its own is from a run that failed before it had any result.
        of_others = self._files(METRICS, COMPLETIONS, RESULTS)
        of_others += [path for path in self._files(CONFIG) if not is_written_config(path)]
        found = of_a_model if has_evaluation else of_a_model + of_others
        if found:
            raise UserError(
                f"{self.folder} holds a model or another run, or at least its {found[0].name}, which an evaluation "
                f"never replaces. Give another --output_dir, such as {self.folder / 'evaluation'}."
            )
        if self._resumes_in_place:
            require_same_evaluation(self.folder / CONFIG, self.config)
            self._require_intact_log()
        elif has_evaluation and not self._overwrites:
            raise UserError(
                f"{self.folder} holds an earlier evaluation. Give another --output_dir, or --overwrite_output_dir. "
                "--resume_from_checkpoint goes on with it."
            )

    def _take_over(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._acquire_lock()
            self._check(take_lock=True)  # again, now that no other run can come between
            for folder in self._files(".vllm-*"):
                remove_folder(folder)
            for path in self._files(RESULTS, METRICS):
                path.unlink()
            self._write_progress(self.progress)
            self.config.write(self.folder / CONFIG, self.began)
            (self.folder / COMPLETIONS).touch()
            os.truncate(self.folder / COMPLETIONS, self.progress.log_bytes)
        except OSError as error:
            raise UserError(f"Cannot write --output_dir {self.folder}: {error.strerror}. Give another.") from error

    def _read_progress(self) -> EvaluationProgress | None:
        path = self.folder / PROGRESS
        if not path.exists():
            log.info("%s holds no evaluation to go on with, so this one starts afresh.", self.folder)
            return None
        try:
            progress = EvaluationProgress(**json.loads(path.read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise self._cannot_resume(f"its {PROGRESS} cannot be read") from error
        if not progress.log_bytes:  # nothing would be kept, so nothing has to stay the same
            self._overwrites = True
            return None
        return progress

    def _write_progress(self, progress: EvaluationProgress) -> None:
        staged = self.folder / f".{PROGRESS}.new"
        staged.write_text(json.dumps(asdict(progress)) + "\n")
        fsync(staged)
        staged.replace(self.folder / PROGRESS)

    def _require_intact_log(self) -> None:
        checksum = 0
        remaining = self.progress.log_bytes
        if (self.folder / COMPLETIONS).is_file():
            with (self.folder / COMPLETIONS).open("rb") as file:
                while block := file.read(min(remaining, 1 << 20)):
                    checksum = zlib.crc32(block, checksum)
                    remaining -= len(block)
        if remaining or checksum != self.progress.log_checksum:
            raise self._cannot_resume(f"its {COMPLETIONS} has been cut short or changed")

    def _cannot_resume(self, reason: str) -> UserError:
        return UserError(f"Cannot resume the evaluation in {self.folder}, as {reason}. {_RESTART}")

    def _cannot_write(self, error: OSError) -> WriteError:
        return WriteError(
            f"Cannot write to {self.folder}: {error.strerror}. Make room, and go on with --resume_from_checkpoint."
        )


def _sample_rows(set_name: str, groups: Sequence[Group]) -> Iterable[dict[str, Any]]:
    for group in groups:
        for sample in [*group.completions, group.greedy] if group.greedy else group.completions:
            own = {"row": group.position, "finished": sample.finished, "logp": sum(sample.sampling_logps)}
            yield {"step": 0, "set": set_name} | completion_row(0, group, sample) | own


def _sample_of(row: dict[str, Any]) -> Completion:
    """The sample of a line in completions.jsonl. Of its log-probs only the sum is left, which its first token gets."""
    ids = row["completion_ids"]
    logp = float("nan") if row["logp"] is None else row["logp"]
    return Completion(
        ids,
        mask=list(map(bool, row.get("completion_mask", []))),
        finished=row["finished"],
        text=row["completion"],
        reward=row["reward"],
        scores=row["rewards"],
        extras=row.get("extras", {}),
        sampling_logps=[logp] + [0.0] * (len(ids) - 1),
        episode=Episode(**row["episode"]) if "episode" in row else None,
    )
