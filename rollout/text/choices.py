"""Multiple-choice rows: listing the choices under letters, and turning a gold index into its letter."""

from __future__ import annotations

import re
from string import ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

from rollout.text.json_values import parsed_if_json

CHOICE_COLUMNS = ("choices", "options")
LETTER_COLUMNS = "A, B, ..."  # in a layout, for a data set that has a column for each choice


class Choices(NamedTuple):
    """The choices of one question.

    Attributes:
        values: As the row has them.
        labels: The row's own label for each, as ARC has them, or none.
        are_typed: Whether they came as a list. In a table's cell, the number 1 and the text "1" look the same.
    """

    values: list[Any]
    labels: list[str]
    are_typed: bool

    @classmethod
    def read(cls, cell: Any) -> Choices | None:
        """From a list, from `{"text": [...], "label": [...]}` or from `{"A": ..., "B": ...}`, or else None."""
        values = parsed_if_json(cell)
        labels: list[Any] = []
        if isinstance(values, dict) and isinstance(values.get("text"), list):
            labels = values.get("label") or []
            values = values["text"]
        elif isinstance(values, dict) and all(len(str(label)) == 1 for label in values):
            labels = [label for label, value in values.items() if value is not None]
            values = [values[label] for label in labels]
        if not isinstance(values, list) or len(values) < 2:
            return None
        if not all(isinstance(value, str | int | float) for value in values):
            return None
        if len(values) > len(ascii_uppercase):
            raise ValueError(f"it has {len(values)} choices, and there are letters for {len(ascii_uppercase)}")
        return cls(values, [str(label) for label in labels], are_typed=not isinstance(cell, str))

    @property
    def texts(self) -> list[str]:
        """The text of each, without the letters if the row has written them in front of all."""
        texts = [str(value).strip() for value in self.values]
        letters = zip(ascii_uppercase, texts, strict=False)
        lettered = [re.fullmatch(rf"(?is)\(?{letter}\s?[.):]\s*(.+)", text) for letter, text in letters]
        return [match[1] for match in lettered if match] if all(lettered) else texts

    def are_listed_in(self, question: str) -> bool:
        """Whether `question` has the choices already, behind letters or numbers that count up, or as bullets."""
        texts = self.texts
        if not all(text in question for text in texts):
            return False
        for labels in (ascii_uppercase, ascii_lowercase, range(1, 27), range(26)):
            labelled = zip(labels, map(re.escape, texts), strict=False)
            if all(
                re.search(rf"(?<![\w.]){label}(?:[):\]]|\.(?!\d))\**\s*{text}", question) for label, text in labelled
            ):
                return True
        bullets = re.findall(r"^[-*] (.*?)\s*$", question, re.MULTILINE)
        return all(text in bullets for text in texts)

    def can_answer(self, gold: Any) -> bool:
        """False for a number that is no choice and no index from 0 or 1: then these are options of another kind."""
        is_number = type(gold) is int or (isinstance(gold, str) and gold.isdecimal() and len(gold) < 10)
        return not is_number or 0 <= int(gold) <= len(self.values) or str(gold) in (*self.texts, *self.labels)

    def listing(self) -> str:
        """One line for each choice, such as `B. Lisbon`."""
        return "\n".join(f"{letter}. {text}" for letter, text in zip(ascii_uppercase, self.texts, strict=False))

    def letter_for(self, gold: Any) -> Any:
        """The letter that `gold` means if it is an index from 0 or one of the row's labels, or else `gold` itself."""
        if isinstance(gold, list):  # of accepted answers
            return [self.letter_for(item) for item in gold]
        if isinstance(gold, float) and gold.is_integer():  # as pandas writes an index
            gold = int(gold)
        if isinstance(gold, bool) or not isinstance(gold, int | str):
            return gold
        written = str(gold).strip()
        if written in self.labels:
            return ascii_uppercase[self.labels.index(written)]
        letters = list(ascii_uppercase[: len(self.values)])
        if written in letters and written in self.texts and letters.index(written) != self.texts.index(written):
            raise ValueError(f"its gold {gold!r} is one choice and the letter of another. Give the choice's index")
        if not re.fullmatch(r"-?[0-9]{1,9}", written):
            return gold

        index = int(written)
        is_index = 0 <= index < len(self.values)
        is_a_choice = written in self.texts
        if not is_index and not is_a_choice:
            raise ValueError(f"its gold {gold!r} is no choice, and no index from 0 to {len(self.values) - 1}")
        if not is_a_choice or (is_index and self.texts[index] == written):
            return ascii_uppercase[index]
        # The number is the text of one choice. If it is also the index of another, only its type can tell them apart.
        choices_are_text = self.are_typed and all(isinstance(value, str) for value in self.values)
        if is_index and not choices_are_text:
            raise ValueError(f"its gold {gold!r} is one choice and the index of another. Give the choice's letter")
        if is_index and isinstance(gold, int):
            return ascii_uppercase[index]
        return ascii_uppercase[self.texts.index(written)]
