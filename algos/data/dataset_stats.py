"""What became of a data set's rows: how many were kept or dropped and why, their lengths, and their fingerprint."""

from __future__ import annotations

import hashlib
import json
from array import array
from collections import Counter
from collections.abc import Collection

from rollout import BadRow, ColumnLayout, Group

MAX_LISTED_BAD_ROWS = 10


class DatasetStats:
    """The counts for one data set, which `DatasetPreprocessor` fills in.

    Args:
        name: `training` or `evaluation`, for messages.
        layout: Which columns hold what.
        hashes_masks: Whether the fingerprint covers loss masks, which that of checkpoint format 1 does not.
        source: Which data set of a mixture it is, for messages. It is empty if there is no mixture.

    Attributes:
        has_environment: Whether an environment's `reset` can give the prompts.
        rows_read: All rows, kept or not.
        rows_kept: Those that are kept. An algorithm may make several groups of one.
        bad_rows: The number of malformed rows.
        first_bad_rows: The first few of them.
        truncated_answers: Answers that were cut to a length limit.
        rendered_prompts: Plain-text prompts that hold the chat template's markup already.
        highest_token: The highest token id.
        columns: The names of all columns.
        row_numbers: For each group, how many rows were read before its own.
        prompt_hashes: For each group, a hash of its prompt.
        prompt_lengths: For each group, its prompt's tokens.
        lengths: For each group, the tokens of its prompt and its longest answer.
    """

    def __init__(self, name: str, layout: ColumnLayout, hashes_masks: bool = True, source: str = "") -> None:
        self._hashes_masks = hashes_masks
        self.name = name
        self.source = source
        self.layout = layout
        self.has_environment = False
        self.rows_read = 0
        self.rows_kept = 0
        self.bad_rows = 0
        self.first_bad_rows: list[BadRow] = []
        self.truncated_answers = 0
        self.rendered_prompts = 0
        self.highest_token = 0
        self.columns: set[str] = set()
        self.row_numbers = array("q")
        self.prompt_hashes = array("q")
        self.prompt_lengths = array("i")
        self.lengths = array("i")
        self._digest = hashlib.sha256()
        self._dropped: Counter[str] = Counter()  # by reason
        self._first_dropped: dict[str, str] = {}
        self._noted: Counter[str] = Counter()  # kept rows, by what the user should be told about them
        self._first_noted: dict[str, str] = {}

    @property
    def fingerprint(self) -> str:
        """A hash of the kept rows' tokens, masks and columns, in order. Checkpoints store it, so it must not change."""
        return self._digest.hexdigest()

    @property
    def layout_report(self) -> str:
        """A sentence or two on where the prompts come from."""
        if self.has_environment and self.layout.prompt is None:
            return "There is no prompt column, so an episode starts from what the environment's `reset` returns."
        return str(self.layout)

    @property
    def drop_reports(self) -> list[str]:
        """One phrase for each reason for which rows were dropped, with its count and its first row."""
        reports = []
        if self.bad_rows:
            first = str(self.first_bad_rows[0]).rstrip(".")
            reports.append(f"{self.bad_rows} because they are bad (first: {first})")
        for reason, count in self._dropped.items():
            reports.append(f"{count} because {reason} (first: {self._first_dropped[reason]})")
        return reports

    @property
    def note_reports(self) -> list[str]:
        """One sentence for each note on the kept rows, with its count and its first row."""
        return [
            f"{count} {self.name} row(s) {note} (first: {self._first_noted[note]})."
            for note, count in self._noted.items()
        ]

    def add_bad(self, fault: BadRow) -> None:
        """Count a malformed row."""
        self.rows_read += 1
        self.bad_rows += 1
        if self.bad_rows <= MAX_LISTED_BAD_ROWS:
            self.first_bad_rows.append(fault)

    def add_dropped(self, reason: str, where: str) -> None:
        """Count a well-formed row that cannot be trained on."""
        self.rows_read += 1
        self._dropped[reason] += 1
        self._first_dropped.setdefault(reason, where)

    def add_kept(self, groups: list[Group], is_rendered: bool, notes: Collection[str]) -> None:
        """Count a row that is kept, the `groups` that it became, and its `notes`."""
        self.rows_read += 1
        self.rows_kept += 1
        if is_rendered:
            self.rendered_prompts += 1
        for note in sorted(notes):
            self._noted[note] += 1
            self._first_noted.setdefault(note, groups[0].where)
        for group in groups:
            self._add_group(group)

    def _add_group(self, group: Group) -> None:
        sequences = [group.prompt_ids, *(completion.ids for completion in group.completions)]
        for ids in sequences:
            self._digest.update(array("i", [*ids, -1]))
        if self._hashes_masks:
            partial_masks = [completion.mask for completion in group.completions if not all(completion.mask)]
            self._digest.update(b"".join(map(bytes, partial_masks)))
        columns = json.dumps(group.columns, skipkeys=True, default=lambda value: type(value).__name__)
        self._digest.update(columns.encode())

        self.highest_token = max(self.highest_token, *map(max, sequences))
        self.columns.update(group.columns)
        self.row_numbers.append(self.rows_read - 1)
        # The hash of integers is the same in every process.
        self.prompt_hashes.append(hash(tuple(group.prompt_ids)) if group.prompt_hash is None else group.prompt_hash)
        self.prompt_lengths.append(len(group.prompt_ids))
        self.lengths.append(group.length)
        self.truncated_answers += sum(not completion.finished for completion in group.completions)
