"""Rewards that compare a completion with the row's gold answer."""

from __future__ import annotations

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

import numpy as np

from rewards.builtin.answer_extraction import after_thinking, final_answer
from rewards.builtin.answer_parsing import Answer, as_words, parse_answer
from rewards.builtin.equivalence import is_same
from rewards.builtin.format_and_length import text_of
from rewards.builtin.golds import GOLD_COLUMNS, UnusableGold, accepted_golds, gold_answers, parse_literal
from rewards.builtin.markup import plain_text
from rewards.builtin.mentions import letter_mentions
from sharding import UserError

_SECOND_LETTER = re.compile(r"(?:\b|\\n)[Bb][.):]")  # in the text of messages, a line break is an escape
_ASKED_SCALE = re.compile(r"\b(?:how many (?:more )?|in )(dozen|thousand|million|billion)s?\b", re.IGNORECASE)


def accuracy(completions: Sequence[Any], answer: Sequence[Any] | None = None, **columns: Any) -> list[float | None]:
    r"""Score 1 for each completion whose one final answer equals its gold, 0 for the others, and None without a gold.

    Only the text after any `</think>` counts. The answer is in `\boxed{}` or <answer> tags, or follows `####` or
    `The answer is`, or else is the last one in the text. A completion that offers several answers scores 0. Numbers
    are compared exactly, with their units; letters, dates, times and words as text; and formulas by math-verify.

    Args:
        completions: Each is a string or a list of chat messages.
        answer: The gold for each completion: an answer, a solution that marks its answer in one of those ways, a list
            of accepted answers, or a dict such as verl's or SQuAD's.
        **columns: The other columns. `solution` or verl's `reward_model` gives the gold where `answer` does not. With
            a list in `choices` or `options`, a choice's letter, text and index count alike. If one of the `prompts`
            asks how many dozens or millions, that word is a unit. The names match in any case.
    """
    by_name = {name.strip().lower(): values for name, values in columns.items()}
    nothing = [None] * len(completions)
    prompts = by_name.get("prompts", nothing)
    choices = by_name.get("choices", by_name.get("options", nothing))
    try:
        return [
            float(_is_correct(text_of(completion), golds, prompt, _by_letter(listed))) if golds else None
            for completion, golds, prompt, listed in zip(
                completions, _golds(answer, columns), prompts, choices, strict=True
            )
        ]
    except UnusableGold as error:
        raise UserError(f"A row {error}") from error


def exact_match(completions: Sequence[Any], answer: Sequence[Any] | None = None, **columns: Any) -> list[float | None]:
    """Score 1 for each completion that is exactly its gold's text, 0 for the others, and None without a gold.

    Only the text after any `</think>` counts, and whitespace around either text is ignored.

    Args:
        completions: Each is a string or a list of chat messages.
        answer: The gold for each completion: a text, a list of accepted ones, or a dict such as verl's or SQuAD's.
        **columns: The other columns. `solution` or verl's `reward_model` gives the gold where `answer` does not. The
            names match in any case.
    """
    return [
        float(after_thinking(text_of(completion)).strip() in [str(gold).strip() for gold in golds]) if golds else None
        for completion, golds in zip(completions, _golds(answer, columns), strict=True)
    ]


def _golds(answer: Sequence[Any] | None, columns: dict[str, Any]) -> list[list[Any]]:
    """The accepted golds for each completion, from keyword arguments that each have a value for each completion."""
    if answer is not None:
        columns = columns | {"answer": answer}
    gold_columns = {name: values for name, values in columns.items() if name.strip().lower() in GOLD_COLUMNS}
    if not gold_columns:
        raise UserError("The reward needs a column `answer` or `solution`. Name yours with --answer_column.")
    rows = zip(*gold_columns.values(), strict=True)
    try:
        return [accepted_golds(dict(zip(gold_columns, row, strict=True))) for row in rows]
    except UnusableGold as error:
        raise UserError(f"A row {error}") from error


def _by_letter(choices: Any) -> dict[str, str]:
    """A row's choices by their letters. Empty if it has no list of them."""
    if isinstance(choices, str) and choices.startswith("["):  # a table's cell
        choices = parse_literal(choices)
    if isinstance(choices, dict):  # ARC's
        choices = choices.get("text")
    if not isinstance(choices, list | tuple | np.ndarray):
        return {}
    return {letter: plain_text(str(choice)) for letter, choice in zip(ascii_uppercase, choices, strict=False)}


def _is_correct(completion: str, golds: list[Any], prompt: Any, choices: dict[str, str]) -> bool:
    """Take one answer from the completion, and only then compare it with the golds."""
    golds = [_index_as_letter(gold, prompt, choices) for gold in golds]
    accepted = [answer for gold in golds for answer in gold_answers(gold)]
    reply = after_thinking(completion)
    if "<think>" in reply:  # it was still thinking when it ended
        return False
    if reply.strip() in [after_thinking(str(gold)).strip() for gold in golds]:
        return bool(reply.strip())  # the gold itself, which may read as a hedge: `3 or 5`

    text = plain_text(reply)
    asked_scale = _ASKED_SCALE.search(str(prompt))
    if asked_scale and asked_scale[1].lower() not in str(golds).lower():  # then `7 dozen` answers with 7
        text = re.sub(rf" {asked_scale[1]}s?\b", "", text, flags=re.IGNORECASE)
    given = final_answer(_without_letters_in_choices(text, choices))
    if given is None:
        return False
    if choices:
        gold_letters = {letter for gold in accepted for letter in _letters_of(gold, "", choices)}
        if gold_letters:
            letters = _letters_of(given.answer, given.wording, choices)
            is_one_choice = len({choices[letter] for letter in letters}) == 1  # a row may list a choice twice
            return is_one_choice and not gold_letters.isdisjoint(letters)
    is_word_for_word = any(gold.kind in ("words", "formula") and gold.equation == given.wording for gold in accepted)
    return is_word_for_word or any(is_same(given.answer, gold) for gold in accepted)


def _index_as_letter(gold: Any, prompt: Any, choices: dict[str, str]) -> Any:
    """The letter of the choice whose index `gold` is, if the prompt lists them under letters, or else `gold`."""
    letters = {str(index): letter for index, letter in enumerate(choices)}
    is_index = str(gold) in letters and str(gold) not in choices.values()
    return letters[str(gold)] if is_index and (prompt is None or _SECOND_LETTER.search(str(prompt))) else gold


def _without_letters_in_choices(text: str, choices: dict[str, str]) -> str:
    """The text with `D) A and B` shortened to `D)` where that is choice D, as it would look like a hedge."""
    for letter, choice in choices.items():
        if letter_mentions(choice):
            text = re.sub(rf"\b({letter}[.):]) ?{re.escape(choice)}(?!\w)", r"\1", text)
    return text


def _letters_of(answer: Answer, wording: str, choices: dict[str, str]) -> set[str]:
    """The letters of the choices that `answer` names. `B. Rome` names two, if Rome is choice A."""
    spelled = {letter for letter, choice in choices.items() if len(choice) > 1 and as_words(choice) == wording}
    if spelled:
        return spelled
    if answer.kind != "choice" or answer.value not in choices:
        return {letter for letter, choice in choices.items() if is_same(answer, parse_answer(choice))}
    label = parse_answer(answer.label)
    labelled = {letter for letter, choice in choices.items() if answer.label and is_same(label, parse_answer(choice))}
    return {answer.value} if answer.value in labelled else {answer.value, *labelled}
