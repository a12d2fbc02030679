"""Which columns of a data set hold what."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from rollout.text.choices import CHOICE_COLUMNS, LETTER_COLUMNS
from rollout.text.columns import (
    DIALOGUE_COLUMNS,
    PROMPT_COLUMNS,
    find_column,
    find_input_columns,
    find_prompt_column,
    is_dialogue_column,
    matching_columns,
    require_column,
)
from rollout.text.rows import Row


class SourceRow(Protocol):
    """A row as a file reader gives it, before its columns are interpreted."""

    @property
    def where(self) -> str:
        """The row's file and line, for error messages."""

    @property
    def columns(self) -> dict[str, Any]:
        """The row's values, by column name."""


@dataclass(frozen=True)
class ColumnLayout:
    """Which columns of a data set hold the prompt, the system prompt and the expected answer. `find` builds one.

    Attributes:
        prompt: The prompt's column. None if there is none, and a prompt is the prefix that a row's answers share.
        input: The `input` column of the Alpaca format, whose text follows the `instruction`.
        system: The system prompt's column.
        answer: A column, or a dotted path into one, that reward functions also get under the name `answer`.
        history: The column with the turns before the prompt, as in the Alpaca format.
        choices: The column with a multiple-choice question's choices.
        KNOWN_NAMES: The usual names of prompt and answer columns, in lower case.
    """

    KNOWN_NAMES: ClassVar = frozenset({*PROMPT_COLUMNS, *DIALOGUE_COLUMNS, "chosen", "rejected", "answer", "solution"})

    prompt: str | None
    input: str | None = None
    system: str | None = None
    answer: str | None = None
    history: str | None = None
    choices: str | None = None

    @classmethod
    def find(cls, names: Collection[str], prompt: str | None = None, answer: str | None = None) -> ColumnLayout:
        """Work out the layout from the columns' names. Raises UserError if a column is missing or ambiguous.

        Args:
            names: The names of the data set's columns.
            prompt: The prompt's column, from `--prompt_column`. By default it is found by its name.
            answer: The expected answer's column, from `--answer_column`.
        """
        if prompt is not None:
            require_column(names, prompt, "--prompt_column")
        if answer is not None and not find_column(names, answer.partition(".")[0].lower()):
            require_column(names, answer, "--answer_column")
        if prompt is None:
            prompt = find_prompt_column(names)
        inputs = find_input_columns(names, prompt) if prompt else []
        choices = [name for name in matching_columns(names, CHOICE_COLUMNS) if name not in (prompt, answer)]
        if not choices and {"A", "B"}.issubset(names) and prompt not in ("A", "B"):
            choices = [LETTER_COLUMNS]
        history = find_column(names, "history")
        return cls(
            prompt,
            input=inputs[0] if inputs else None,
            system=find_column(names, "system"),
            answer=answer,
            history=history if history != prompt else None,
            choices=choices[0] if prompt and choices else None,
        )

    def __str__(self) -> str:
        if self.prompt is None:
            return (
                "There is no prompt column, so a row is one whole text, or its prompt is what its answers start with."
            )
        description = f"Prompts come from the column {self.prompt!r}"
        if is_dialogue_column(self.prompt):
            description += ", without the last answer"
        if self.input:
            description += f", followed by {self.input!r}"
        if self.choices:
            description += f", with any choices in {self.choices!r} under letters"
        if self.history:
            description += f", after the turns in {self.history!r}"
        if self.system:
            description += f", after the system prompt in {self.system!r}"
        description += "."
        if self.answer:
            description += f" The rewards' `answer` is {self.answer!r}."
        return description

    def row(self, record: SourceRow) -> Row:
        """A Row with this layout, from any `record` that has `where` and `columns`.

        The two share the dict of columns. If the layout has an `answer` column, its value is added as `answer`. If the
        row's choices are listed under letters, a gold that is an index becomes its letter.
        """
        row = Row(record.where, record.columns, self, from_arrow=getattr(record, "from_arrow", False))
        if self.answer:
            row.columns["answer"] = row.at_path(self.answer)
        if self.choices:
            row.letter_the_gold()
        return row
