"""Finding the numbers, formulas and choices' letters that a text mentions."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from rewards.builtin.answer_parsing import Answer, parse_answer
from rewards.builtin.unit_parsing import UNIT

# All that is not mathematics. What lies between two such pieces is one formula, however many numbers it has.
_PROSE = re.compile(
    r"(?P<keep>\\begin\{\w*matrix\}[^\n]{0,500}?\\end\{\w*matrix\}|\\[A-Za-z]+|\b(?:sin|cos|tan|log|ln|pi)\b)"
    r"|\b(?:[aAI](?= (?:[A-Za-z]{2}|\$?\d))|I(?=')|[A-Za-z]\.[a-z]\.)"  # an article, `I`, or `p.m.`
    r"|\b[A-Z](?:&[A-Z]|(?=-[a-z]{2}))"  # `M&M`, `T-shirt`
    r"|[^\W\d_]{2,}(?:\w|-\d+\b|\^\{?-?\d+\}?)*"  # a word, with the digits in `CO2`, `COVID-19` and `cm^2`
    r"|'[a-z]+|(?<=\w)\.(?=\.)|\.(?!\d)|(?<=[A-Za-z.])\.|!|(?<!\d):|:(?!\d)"
    r"|(?<=\d) (?=\()"  # before a remark in brackets
    r"|(?m:^[-*] )|\\\\"
    r"|[^-+*/^_=<>%°(){}\[\]|$€£¥₹,;:.\\~ \dA-Za-z]"
)
_HAS_VALUE = re.compile(r"\d|\\(?:pi|infty|frac|sqrt|sin|cos|tan|cot|sec|csc)|[a-z](?: - | ?\+ ?)[a-z]")
_LAST_STEP = re.compile(r".*(?:\\approx ?|[,;] (?=[^,;=]*\d[^,;=]*=[^,;]*$))")  # up to the last step of a calculation
_UNIT_WITHOUT_SPACE = re.compile(r"((?:^|= ?)[\d.,]+)(?=[mgshL]\b(?! ?[-+*]))")  # outside a box, `500m` is a length

# A capital letter by itself. `A` and `I` before a word are an article and a pronoun, unless that word rules it out.
_NOT_A_WORD = r"(?![AI] (?!(?:or|and|is|because|since|as|which|but)\b)[A-Za-z]{2})"
LETTER = rf"(?:\([A-Za-z]\)|\[[A-Z]\]|(?<![\w'\\°(]){_NOT_A_WORD}[A-Z](?![\w']|-\w\w)\)?|(?<![\w(])[a-z]\))"
_LETTER = re.compile(LETTER)


@dataclass(frozen=True)
class Mention:
    """An answer, and where it stands in a text."""

    answer: Answer
    start: int
    end: int


class Mark(IntEnum):
    """How a text sets an answer apart, from the weakest way to the strongest."""

    NONE = 0
    STATEMENT = 1  # `The answer is`, `Answer:` or `####`
    TAG = 2
    BOX = 3


@dataclass(frozen=True)
class Candidate(Mention):
    """An answer that a text gives, how it is marked, and its `wording`: all that the mark covers, as words."""

    mark: Mark = Mark.NONE
    wording: str = ""


def math_spans(text: str) -> list[tuple[int, int]]:
    """The start and the end of each number or formula in `text`, with its unit."""
    masked = _PROSE.sub(lambda prose: prose["keep"] or "\0" * len(prose[0]), text)
    spans: list[tuple[int, int]] = []
    for run in re.finditer(r"[^\0]+", masked):
        start = max(run.start(), spans[-1][1] if spans else 0)
        start, end = _trimmed(text, start, run.end())
        if not _HAS_VALUE.search(text, start, end):
            continue
        unit = UNIT.match(text, end)
        spans.append((start, unit.end() if unit else end))
    return spans


def math_mention(text: str, span: tuple[int, int]) -> Mention:
    """Read one of the `math_spans` of `text`."""
    start, end = span
    formula = text[start:end]
    earlier_steps = _LAST_STEP.match(formula[:200])
    if earlier_steps:
        formula = formula[earlier_steps.end() :]
    formula = _UNIT_WITHOUT_SPACE.sub(r"\1 ", formula)
    return Mention(parse_answer(formula), start, end)


def mentions_like(answer: Answer, text: str, backwards: bool = False) -> Iterator[Mention]:
    """All in `text` that could take the place of `answer`: letters for a letter, and otherwise mathematics."""
    step = -1 if backwards else 1
    if answer.kind == "choice":
        return iter(letter_mentions(text)[::step])
    return (math_mention(text, span) for span in math_spans(text)[::step])


def letter_mentions(text: str) -> list[Mention]:
    """Each letter in `text` that could name a choice."""
    return [Mention(parse_answer(letter[0]), *letter.span()) for letter in _LETTER.finditer(text)]


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """The span without the punctuation around it, and without brackets that belong to the sentence."""
    run = text[start:end]
    core = run.lstrip(" ,;)]}")
    start += len(run) - len(core)
    core = core.rstrip(" ,;([{-*/=|")
    unclosed = sum(map(core.count, "([")) - sum(map(core.count, ")]"))
    if unclosed > 0 and core[0] in "([":
        return start + 1, start + len(core)
    if unclosed < 0 and core[-1] in ")]":
        return start, start + len(core) - 1
    return start, start + len(core)
