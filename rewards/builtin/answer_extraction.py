"""Finding the one answer that a completion commits to. Nothing here sees the gold, so nothing can favour it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rewards.builtin.answer_parsing import Answer, as_words, parse_answer
from rewards.builtin.equivalence import is_constant, restates
from rewards.builtin.hedges import is_denied, is_hedged
from rewards.builtin.mentions import Candidate, Mark
from rewards.builtin.prose_answers import is_name, stated_answers, unmarked_answer, whole_answer
from rewards.builtin.unit_parsing import UNIT, is_measure, parse_unit

_MAX_DIFFERENT_ANSWERS = 16  # more are a hedge, which is not worth comparing pair by pair

_BRACE_TOKEN = re.compile(r"\\boxed ?\{|\\.|[{}]")  # `\boxed{`, an escaped character such as `\{`, or a brace
_ANSWER_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*)(?:</answer>|$)", re.DOTALL)
_CORRECTION = re.compile(r"\b(?:wait|actually|mistake|error|wrong|incorrect|correction|oops|sorry|recheck)\b", re.I)
_FINAL = re.compile(r"\bfinal answer\b", re.IGNORECASE)


def after_thinking(text: str) -> str:
    """What follows the last `</think>` in `text`, or all of it if there is none."""
    return text.rpartition("</think>")[2]


def final_answer(text: str) -> Candidate | None:
    """The answer of a `text` that `plain_text` has cleaned. None if it gives none, or does not commit to one."""
    marked = [candidate for candidate in marked_answers(text) if not is_denied(text, candidate)]
    candidate = _agreed_answer(text, marked) if marked else unmarked_answer(text)
    if candidate is None or is_denied(text, candidate):
        return None
    return None if is_hedged(text, candidate, is_marked=candidate.mark >= Mark.TAG) else candidate


def marked_answers(text: str) -> list[Candidate]:
    """Each answer in `text` that is in a box, in tags or after a statement such as `The answer is`, in order."""
    strong = [*_boxes(text), *_tags(text)]
    stated = list(stated_answers(text))
    # A statement in words may be prose, such as `the answer is simple`, so it gives way to firmer ones.
    if any(candidate.answer.kind != "words" for candidate in strong):
        stated = [candidate for candidate in stated if _is_definite(candidate.answer)]
    elif any(candidate.answer.kind != "words" for candidate in stated):
        stated = [candidate for candidate in stated if candidate.answer.kind != "words" or is_name(text, candidate)]
    return sorted(strong + stated, key=lambda candidate: candidate.start)


def _agreed_answer(text: str, marked: list[Candidate]) -> Candidate | None:
    """The answer on which the marks agree, after at most one correction. Boxes side by side are one answer, a list."""
    if len({candidate.answer for candidate in marked}) > _MAX_DIFFERENT_ANSWERS:
        return None
    first = len(marked) - 1
    while first > 0 and _agree(marked[first - 1], marked[-1]):
        first -= 1
    earlier = marked[:first]
    if earlier:
        gap = text[earlier[-1].end : marked[first].start]
        is_corrected = _CORRECTION.search(gap) and all(_agree(other, earlier[0]) for other in earlier)
        is_summed_up = _FINAL.search(gap) and not _FINAL.search(text, 0, earlier[-1].end)
        if not (is_corrected or is_summed_up) or re.search(r"\b(?:or|maybe|perhaps)\b", gap[-60:], re.IGNORECASE):
            return _listed_boxes(text, marked)
    agreed = marked[first:]
    if not all(_agree(other, agreed[0]) for other in agreed):
        return None
    return max(agreed, key=lambda candidate: (candidate.mark, candidate.start))


def _agree(first: Candidate, second: Candidate) -> bool:
    """`The answer is 12` may go with the letter of that choice."""
    is_letter_and_value = (first.answer.kind == "choice") != (second.answer.kind == "choice")
    if is_letter_and_value and Mark.STATEMENT in (first.mark, second.mark):
        return True
    return first.answer == second.answer or restates(first.answer, second.answer)


def _listed_boxes(text: str, marked: list[Candidate]) -> Candidate | None:
    r"""`\boxed{1} and \boxed{2}` as the list `1, 2`, which only a gold that is that list can equal."""
    if any(candidate.mark != Mark.BOX or not candidate.answer.is_math for candidate in marked):
        return None
    items = dict.fromkeys(candidate.answer.equation for candidate in marked)
    if len(items) == 1:  # they differ in their units
        return None
    return Candidate(parse_answer(", ".join(items)), marked[0].start, marked[-1].end, Mark.BOX)


def _boxes(text: str) -> Iterator[Candidate]:
    r"""Each closed `\boxed{}` that holds no other. Braces nest, so one regular expression cannot find them."""
    open_braces: list[re.Match[str]] = []
    last_start = -1
    for token in _BRACE_TOKEN.finditer(text):
        if token[0] == "{" or token[0].startswith(r"\boxed"):
            open_braces.append(token)
        elif token[0] == "}" and open_braces:
            opening = open_braces.pop()
            if opening[0] == "{" or opening.start() < last_start:
                continue
            last_start = opening.start()
            content = text[opening.end() : token.start()].strip()
            if content:  # an empty box repeats the instruction
                measure = _measure_at(text, token.end())
                answer = whole_answer(content + measure)
                if measure and answer.kind == "words":
                    answer = whole_answer(content)
                yield Candidate(answer, opening.start(), token.end() + len(measure), Mark.BOX, as_words(content))


def _measure_at(text: str, position: int) -> str:
    r"""The scale or the measure that follows a box, as in `\boxed{12} km`, or nothing."""
    words = UNIT.match(text, position)
    parsed = parse_unit(words[0]) if words else None
    return words[0] if words and parsed and (parsed[0] != 1 or is_measure(parsed[1])) else ""


def _tags(text: str) -> Iterator[Candidate]:
    """Each <answer> tag. What it holds is searched like a completion."""
    for tag in _ANSWER_TAG.finditer(text):
        content = tag[1].strip()
        if content.strip("."):
            inner = final_answer(content)
            answer = inner.answer if inner else Answer("words", as_words(content))
            yield Candidate(answer, *tag.span(), Mark.TAG, as_words(content))


def _is_definite(answer: Answer) -> bool:
    """Whether it is a letter or a value. `The answer is 2x` may only be a step."""
    return answer.kind == "choice" or (answer.is_math and is_constant(answer))
