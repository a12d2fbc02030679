"""One pass over a data set: tokenizing each row, and dropping those that are bad or too long."""

from __future__ import annotations

import logging
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

from jinja2 import TemplateError

from algos.base.algorithm import Algorithm
from algos.data.dataset_stats import MAX_LISTED_BAD_ROWS, DatasetStats
from algos.data.options import DataOptions
from algos.data.raw_rows import RawRow
from algos.data.row_chunks import take_rows
from algos.data.sources import RawRows
from algos.data.tokenized_dataset import TokenizedDataset
from rewards import Scorer
from rollout import BadRow, ColumnLayout, DropRow, Encoder, Environments, Format1Layout, Group, Row, encode_for_episodes
from sharding import UserError

log = logging.getLogger("policy_zoo")

# The first rows, whose column names decide the layout.
_LAYOUT_ROWS = 1000
_LAYOUT_CHARACTERS = 32 << 20
# What a thread encodes at a time.
_CHUNK_ROWS = 128
_CHUNK_CHARACTERS = 1 << 20


class _Kept(NamedTuple):
    groups: list[Group]
    notes: set[str]


class _Dropped(NamedTuple):
    reason: str
    where: str


_Encoded = _Kept | BadRow | _Dropped


@dataclass(frozen=True)
class DatasetPreprocessor:
    """Turns raw rows into tokenized groups.

    Attributes:
        algorithm: Its `encode` makes a group, or several, of each row.
        options: The data flags.
        encoder: The chat template and the tokenizer.
        scorer: It says which columns the rewards need.
        context_length: The most tokens that the model takes.
        environments: Those of a run with multi-turn episodes.
    """

    algorithm: Algorithm
    options: DataOptions
    encoder: Encoder
    scorer: Scorer
    context_length: int
    environments: Environments | None = None

    @property
    def purpose(self) -> str:
        """What messages call the run's main data."""
        return "training" if self.algorithm.trains else "evaluation"

    def run(self, raw_rows: RawRows, name: str, source: str = "") -> tuple[TokenizedDataset, DatasetStats]:
        """The rows that can be used, and what became of the others. `name` and `source` are as for `DatasetStats`."""
        first_rows = take_rows(raw_rows, _LAYOUT_ROWS, _LAYOUT_CHARACTERS)
        if not first_rows:
            raise UserError(f"The {name} data has no rows. Check the data set.")
        stats = DatasetStats(name, self._find_layout(first_rows, ColumnLayout), source=source)
        stats.has_environment = self.environments is not None and self.environments.options.has_environment
        encoded = self._encode_all(chain(first_rows, raw_rows), stats.layout)
        dataset = TokenizedDataset(self._keep_and_count(encoded, stats))

        self._require_usable(dataset, stats)
        _log_stats(stats)
        self._warn_of_unread_answer(stats)
        return dataset, stats

    def format_1_fingerprint(self, raw_rows: RawRows) -> str:
        """The fingerprint that a checkpoint of format 1 has for these rows. `encoder` has to be a `Format1Encoder`."""
        first_rows = take_rows(raw_rows, _LAYOUT_ROWS, _LAYOUT_CHARACTERS)
        stats = DatasetStats("training", self._find_layout(first_rows, Format1Layout), hashes_masks=False)
        for _ in self._keep_and_count(self._encode_all(chain(first_rows, raw_rows), stats.layout), stats):
            pass
        return stats.fingerprint

    def _find_layout(self, rows: list[RawRow | BadRow], layout_class: type[ColumnLayout]) -> ColumnLayout:
        names = dict.fromkeys(name for row in rows if isinstance(row, RawRow) for name in row.columns)
        if not names:
            return ColumnLayout(None)
        layout = layout_class.find(names, self.options.prompt_column, self.options.answer_column)
        return layout if self.options.add_history_and_choices else replace(layout, history=None, choices=None)

    def _encode_all(self, raw_rows: RawRows, layout: ColumnLayout) -> Iterator[_Encoded]:
        """In order. Threads help if the time goes to the tokenizer, which releases the GIL, and otherwise hinder."""

        def encode_chunk(chunk: list[RawRow | BadRow]) -> list[_Encoded]:
            return [self._encode(raw_row, layout) for raw_row in chunk]

        threads = min(4, os.cpu_count() or 1)
        pending: deque[Future[list[_Encoded]]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            while chunk := take_rows(raw_rows, _CHUNK_ROWS, _CHUNK_CHARACTERS):
                uses_threads = self.encoder.gains_from_threads
                if uses_threads:
                    pending.append(pool.submit(encode_chunk, chunk))
                while len(pending) > (threads if uses_threads else 0):
                    yield from pending.popleft().result()
                if not uses_threads:
                    yield from encode_chunk(chunk)
            for future in pending:
                yield from future.result()

    def _encode(self, raw_row: RawRow | BadRow, layout: ColumnLayout) -> _Encoded:
        if isinstance(raw_row, BadRow):
            return raw_row
        try:
            row = layout.row(raw_row)
            if self.environments:
                groups = encode_for_episodes(row, self.encoder, self.environments, self._groups_of)
            else:
                groups = self._groups_of(row, self.encoder.for_row(row))
            if not groups:
                raise DropRow("the algorithm's `encode` gave no groups")
            problem = self.scorer.objection(row.columns)
            if problem:
                raise BadRow(row.where, problem)
            for group in groups:
                self._check_lengths(group)
        except DropRow as reason:
            return _Dropped(str(reason), raw_row.where)
        except BadRow as fault:
            return fault
        except TemplateError as error:
            return BadRow(raw_row.where, f"is refused by the chat template: {str(error).rstrip('.')}.")
        for group in groups:
            group.where = raw_row.where
        return _Kept(groups, row.notes)

    def _groups_of(self, row: Row, encoder: Encoder) -> list[Group]:
        encoded = self.algorithm.encode(row, encoder)
        return [encoded] if isinstance(encoded, Group) else list(encoded)

    def _check_lengths(self, group: Group) -> None:
        if not group.prompt_ids or not all(completion.ids for completion in group.completions):
            raise DropRow("the prompt or an answer has no tokens")
        prompt_length = len(group.prompt_ids)
        limit = self.options.max_prompt_length
        if limit and prompt_length > limit:
            raise DropRow(f"the prompt is longer than --max_prompt_length {limit}")
        if not limit and prompt_length > self.context_length:
            raise DropRow(f"the prompt is longer than the model's context of {self.context_length}")
        if max(group.length, prompt_length + 1) > self.context_length:
            raise DropRow(f"the text is too long for the model's context of {self.context_length} tokens")

    def _keep_and_count(self, encoded: Iterator[_Encoded], stats: DatasetStats) -> Iterator[Group]:
        for item in encoded:
            if isinstance(item, BadRow):
                stats.add_bad(item)
            elif isinstance(item, _Dropped):
                stats.add_dropped(item.reason, item.where)
            else:
                stats.add_kept(item.groups, self.encoder.is_rendered(item.groups[0].prompt), item.notes)
                yield from item.groups

    def _warn_of_unread_answer(self, stats: DatasetStats) -> None:
        answer = stats.layout.answer
        has_solution = any(column.strip().lower() == "solution" for column in stats.columns)
        if answer and answer.lower() != "solution" and has_solution and self.scorer.solution_readers:
            log.warning(
                "--answer_column %s has no effect on %s, whose gold is the column `solution`. `accuracy` reads yours.",
                *(answer, " and ".join(self.scorer.solution_readers)),
            )

    def _require_usable(self, dataset: TokenizedDataset, stats: DatasetStats) -> None:
        if stats.bad_rows and not (self.options.skip_bad_rows and dataset):
            lines = [f"{stats.bad_rows} of {stats.rows_read} {stats.name} rows are bad:"]
            lines += [f"  {fault}" for fault in stats.first_bad_rows]
            if stats.bad_rows > MAX_LISTED_BAD_ROWS:
                lines.append("  ...")
            lines.append("Fix or remove them, or drop them with --skip_bad_rows." if dataset else "Fix the data.")
            raise UserError("\n".join(lines))
        if not dataset:
            reasons = "; ".join(stats.drop_reports)
            raise UserError(f"No {stats.name} rows are left. Dropped {reasons}. Fix them, or raise the limit.")


def _log_stats(stats: DatasetStats) -> None:
    def say(level: int, text: object) -> None:
        log.log(level, "%s%s", f"In {stats.source}: " if stats.source else "", text)

    if stats.layout != ColumnLayout("prompt"):
        say(logging.INFO if stats.layout.prompt or stats.has_environment else logging.WARNING, stats.layout_report)
    for report in stats.drop_reports:
        say(logging.WARNING, f"Of {stats.rows_read} {stats.name} rows, dropped {report}.")
    for report in stats.note_reports:
        say(logging.WARNING, report)
    cut = stats.truncated_answers
    if cut:
        say(logging.WARNING, f"{cut} answers in the {stats.name} rows were cut to fit the length limit.")
    rendered = stats.rendered_prompts
    if rendered:
        say(logging.INFO, f"{rendered} prompts already hold the chat template's markup and are left as they are.")
