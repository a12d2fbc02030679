"""Finding the one answer that a completion commits to. Nothing here sees the gold, so it cannot choose in its favour."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import pairwise

from rewards.builtin.answer_parsing import INITIALS, MAX_ANSWER_LENGTH, Answer, as_words, parse_answer
from rewards.builtin.equivalence import announced_letter, is_constant, restates
from rewards.builtin.hedges import is_denied, is_hedged, offers_another_choice
from rewards.builtin.mentions import LETTER, Mention, letter_mentions, math_mention, math_spans
from rewards.builtin.unit_parsing import UNIT, is_measure, parse_unit

_MAX_DIFFERENT_ANSWERS = 16  # more are a hedge, which is not worth comparing pair by pair

_BRACE_TOKEN = re.compile(r"\\boxed ?\{|\\.|[{}]")  # `\boxed{`, an escaped character such as `\{`, or a brace
_ANSWER_TAG = re.compile(r"<answer>((?:(?!</?answer>).)*)(?:</answer>|$)", re.DOTALL)
_ANNOUNCEMENT = re.compile(
    r"(?:\b(?:answer(?: (?:to|for) [^.\n]{1,40}?| here| choice)?|(?:correct|best|right) (?:option|choice))"
    r" (?P<verb>is|(?:would|must|should|will) be)\b[ ,]?:?"
    r"|\b(?:answer|(?:correct|best|right) (?:option|choice))\"? ?[:=]"
    r"|答案 ?[是为:]+"
    r"|(?m:^[# ]*(?:final )?answer$)"
    r"|(?<!#)(?P<hashes>####)(?!#))"
    r"\s?(?:(?:therefore|thus|then|clearly|simply|indeed|probably|likely|most likely|definitely|I think),? )*[\"']?",
    re.IGNORECASE,
)
_NO_ANNOUNCEMENT = re.compile(  # before `answer`, as in `each correct answer is 2 points` or `to check our answer:`
    r"(?:/|\b(?:each|every|per|an?|wrong|incorrect|(?:check|verify)\w* \w+) )(?:correct |right )?$", re.IGNORECASE
)
_SENTENCE = re.compile(r"(?:[^\n.!?]|[.!?](?=[^\s\"]| [\\*/=])|(?<=\b[A-Z])\.|(?<=\b(?:St|Mr|Dr|Mt|Jr))\.)*")
_REASON = re.compile(r",? (?:because|since)\b|, (?:which|as|not)\b| \((?:not|because|since)\b|\"[,}]")
_COMMENT = re.compile(r"(?:not|correct|right|wrong|incorrect|valid|consistent|reasonable|helpful|all|it|left|\w+ed)\b")
_CORRECTION = re.compile(r"\b(?:wait|actually|mistake|error|wrong|incorrect|correction|oops|sorry|recheck)\b", re.I)
_FINAL = re.compile(r"\bfinal answer\b", re.IGNORECASE)

_LEADING_LETTER = re.compile(
    rf"(?!{INITIALS})(?:(?i:option|choice|letter) )?{LETTER}"
    r"(?=$|[\n.,;:\"]|(?<=[)\]])(?! ?[-+*/^(\\=] ?[\d(])|!| [-—] \w\w| \(| (?:because|since|as|which|is|or|and|but)\b)"
)
_YES_OR_NO = re.compile(r"(?:yes|no|true|false)(?=[,.!\n]| because\b)", re.IGNORECASE)
_PICKED_LETTER = re.compile(
    rf"(?:\b(?i:choose|pick|select|go with|be|option|choice|(?:so|thus|hence|therefore),?)|'s) (?P<before>{LETTER})(?=[.!]?$|[.:,)]? [A-Z])"
    rf"|(?P<after>{LETTER})(?:(?! is )[^.\n]){{0,30}} is (?:the )?(?:correct|right|best|answer)\b"
)
_LAST_PHRASE = re.compile(r".*(?:\b(?:is|are|was):?|\b[Ii]t's|:)\s(?P<phrase>.+)", re.DOTALL)
_NAME = re.compile(  # `Lisbon`, `the Nile`, `Apollo 11`
    r"(?!(?:So|Thus|Then|Hence|Therefore|Total|Sum|Answer|Result|About|Around|Approximately|Exactly|Only|Just|Maybe|"
    r"Not|Over|Under|Rs|USD)\b)(?:the )?(?:[A-Z][a-z.]+ ?){1,4}(?:(?<= )\d+(?:, \d{4})?)?"
)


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


def after_thinking(text: str) -> str:
    """What follows the last `</think>` in `text`, or all of it if there is none."""
    return text.rpartition("</think>")[2]


def final_answer(text: str) -> Candidate | None:
    """The answer of a `text` that `plain_text` has cleaned. None if it gives none, or does not commit to one."""
    marked = [candidate for candidate in marked_answers(text) if not is_denied(text, candidate)]
    candidate = _agreed_answer(text, marked) if marked else _unmarked_answer(text)
    if candidate is None or is_denied(text, candidate):
        return None
    return None if is_hedged(text, candidate, is_marked=candidate.mark >= Mark.TAG) else candidate


def marked_answers(text: str) -> list[Candidate]:
    """Each answer in `text` that is in a box, in tags or after a statement such as `The answer is`, in order."""
    strong = [*_boxes(text), *_tags(text)]
    stated = list(_statements(text))
    # A statement in words may be prose, such as `the answer is simple`, so it gives way to firmer ones.
    if any(candidate.answer.kind != "words" for candidate in strong):
        stated = [candidate for candidate in stated if _is_definite(candidate.answer)]
    elif any(candidate.answer.kind != "words" for candidate in stated):
        stated = [candidate for candidate in stated if candidate.answer.kind != "words" or _is_name(text, candidate)]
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
                answer = _enclosed_answer(content + _measure_at(text, token.end()))
                if answer.kind == "words":
                    answer = _enclosed_answer(content)
                end = token.end() + len(_measure_at(text, token.end()))
                yield Candidate(answer, opening.start(), end, Mark.BOX, as_words(content))


def _measure_at(text: str, position: int) -> str:
    r"""The scale or the measure that follows a box, as in `\boxed{12} km`, or nothing."""
    words = UNIT.match(text, position)
    parsed = parse_unit(words[0]) if words else None
    return words[0] if words and parsed and (parsed[0] != 1 or is_measure(parsed[1])) else ""


def _enclosed_answer(content: str) -> Answer:
    """All of `content` as one answer. Several letters, as in `A) Rome, B) Lisbon`, are no choice."""
    answer = parse_answer(content)
    forms = [parse_answer(form) for form in re.split(r",? or |=|\\approx", content, maxsplit=2)[-2:]]
    if len(forms) == 2 and all(form.kind == "number" and not form.left_side for form in forms):
        if restates(*forms):  # `1/2 or 0.5`
            return answer if answer.kind == "number" else forms[0]
        if " or " not in content:  # `3 = 5`
            return Answer("words", as_words(content))
    letter = _LEADING_LETTER.match(content)
    if answer.kind == "choice" and letter and offers_another_choice(answer.value, content[letter.end() :]):
        return Answer("words", as_words(content))
    if answer.kind == "choice" and re.search(r"^or\b|\b(?:maybe|perhaps|is (?:not|wrong|incorrect))\b", answer.label):
        return Answer("words", as_words(content))
    return answer


def _tags(text: str) -> Iterator[Candidate]:
    """Each <answer> tag. What it holds is searched like a completion."""
    for tag in _ANSWER_TAG.finditer(text):
        content = tag[1].strip()
        if content.strip("."):
            inner = final_answer(content)
            answer = inner.answer if inner else Answer("words", as_words(content))
            yield Candidate(answer, *tag.span(), Mark.TAG, as_words(content))


def _statements(text: str) -> Iterator[Candidate]:
    for announcement in _ANNOUNCEMENT.finditer(text):
        if _NO_ANNOUNCEMENT.search(text, max(0, announcement.start() - 30), announcement.start()):
            continue
        start = announcement.end()
        rest = text[start : start + MAX_ANSWER_LENGTH]
        sentence = _first_sentence(rest)
        is_marked_again = re.search(r"\\boxed|</?answer>", sentence) or _ANNOUNCEMENT.match(sentence)
        if is_marked_again and not re.match(r"(?:(?!\\boxed|<answer>).)*\b(?:or|and)\b", sentence):
            continue
        is_heading = re.match(r"\d+\. +\S|(?!-?\$?\.?\d)", rest) and "\n" in rest
        if announcement["hashes"] and is_heading:
            continue
        stated = _stated_answer(rest, sentence, has_verb=bool(announcement["verb"] or announcement["hashes"]))
        if stated:
            wording = as_words(_REASON.split(sentence)[0])
            yield Candidate(stated.answer, start + stated.start, start + stated.end, Mark.STATEMENT, wording)


def _stated_answer(rest: str, sentence: str, has_verb: bool) -> Mention | None:
    """The answer with which `rest` starts. Without a verb, `Answer:` may instead head a whole worked solution."""
    opening = _opening_choice(rest)
    if opening:
        return opening
    phrase = _REASON.split(sentence)[0]
    spans = math_spans(phrase)
    has_later_numbers = bool(re.search(r"\d", rest[len(sentence) :]))
    if spans and re.fullmatch(r"(?:about|approximately|around|roughly|exactly|equal to)? ?", phrase[: spans[0][0]]):
        mention = _stated_math(phrase, spans)
        is_step = re.search(r"\d", mention.answer.left_side) or re.match(r"\d+\. [^\n]*\n(?:.*\n)*2\. ", rest)
        is_subject = mention.end < spans[-1][0] and re.match(r" (?!or\b|and\b|to\b)[a-z]|, so ", phrase[mention.end :])
        return None if not has_verb and (is_subject or (is_step and has_later_numbers)) else mention

    if not phrase.strip() or phrase.endswith(":") or _COMMENT.fullmatch(phrase.partition(" ")[0]):
        return None
    if spans and re.search(r"\d", sentence[len(phrase) :]):  # `the sum of 3 and 4, which is 7`
        return None
    is_sentence = phrase.startswith("that ") or (not has_verb and (spans or re.search(r" (?:is|are) ", phrase)))
    if _NAME.fullmatch(phrase) or not (is_sentence or has_later_numbers):
        return Mention(parse_answer(phrase), 0, len(phrase))
    if has_verb and not is_sentence and (spans or len(phrase) == 1):
        return Mention(parse_answer(phrase), 0, len(phrase))
    return None


def _stated_math(phrase: str, spans: list[tuple[int, int]]) -> Mention:
    """The first value in `phrase`, or the result of the calculation or all of the list that it starts."""
    first = math_mention(phrase, spans[0])
    last = math_mention(phrase, spans[-1])
    gaps = [phrase[left[1] : right[0]] for left, right in pairwise(spans)]
    if gaps and all(re.fullmatch(r",? (?:and|or) ", gap) for gap in gaps) and not restates(first.answer, last.answer):
        return Mention(parse_answer(phrase[first.start : last.end]), first.start, last.end)
    is_calculation = re.match(r" ?[-+*/x=\\](?:(?! or )[^,;])*=(?:(?! or )[^,;])*$", phrase[first.end :])
    return replace(last, start=first.start) if is_calculation else first


def _opening_choice(text: str) -> Mention | None:
    """The letter, or the yes or no, with which `text` starts."""
    letter = _LEADING_LETTER.match(text)
    if letter:
        label = _REASON.split(_first_sentence(text[letter.end() :].lstrip(".:,- ")))[0]
        is_list = re.fullmatch(rf"(?:(?:,|,? and|,? or) {LETTER})+\.?", _first_sentence(text)[letter.end() :])
        if not is_list:
            return Mention(replace(parse_answer(letter[0]), label=label.strip("() ")), *letter.span())
    word = _YES_OR_NO.match(text)
    if word and not re.match(r"\W+(?:(?:and|or|maybe) )?(?:yes|no|true|false)\b", text[word.end() :], re.IGNORECASE):
        return Mention(parse_answer(word[0]), *word.span())
    return None


def _unmarked_answer(text: str) -> Candidate | None:
    """The answer of a text without marks: a choice that it opens or ends with, its last words, or its last number."""
    mention = _picked_letter(text) or _sole_opening_choice(text) or _last_value(text)
    announcement = _ANNOUNCEMENT.match(text)
    wording = as_words(text[announcement.end() :] if announcement else text)
    return mention and Candidate(mention.answer, mention.start, mention.end, Mark.NONE, wording)


def _sole_opening_choice(text: str) -> Mention | None:
    opening = _opening_choice(text)
    if opening is None or opening.answer.kind != "choice":
        return opening
    # `A: 18` is a transcript, `B is in Italy` a remark, and `A) ... B) ...` a walk through the choices.
    after = text[opening.end :]
    return None if re.match(r":| is\b", after) or re.search(r"(?<!\w)[A-Z][.)]\s", after) else opening


def _picked_letter(text: str) -> Mention | None:
    """The one letter that a text picks, as in `I choose B` or `B is correct`, if its last sentence is about letters."""
    start = _last_sentence_start(text)
    sentence = text[start:]
    letters = letter_mentions(sentence)
    if not letters:
        return None
    spans = [pick.span(pick.lastgroup or 0) for pick in _PICKED_LETTER.finditer(text)]
    picks = [Mention(parse_answer(text[slice(*span)]), *span) for span in spans]
    picks = [pick for pick in picks if not is_denied(text, pick)]
    if picks:
        return picks[-1] if len({pick.answer for pick in picks}) == 1 else None

    # math-verify knows looser wordings, but takes any one of several letters, and overlooks a denial.
    letter = letters[0]
    is_plain = len(letters) == 1 and "answer" in sentence.lower() and not re.search(r"\d|\bnot\b|n't", sentence)
    if is_plain and announced_letter(sentence, letter.answer.value):
        return Mention(letter.answer, start + letter.start, start + letter.end)
    return None


def _last_value(text: str) -> Mention | None:
    """The words after the last `is` or colon if they look like an answer, or else the last number or formula."""
    spans = math_spans(text)
    start = _last_sentence_start(text)
    clause = _LAST_PHRASE.fullmatch(text, start)
    if clause:
        start = clause.start("phrase")
    phrase = text[start:].rstrip(".!")
    letter = _opening_choice(phrase) if clause else None
    if letter:
        return Mention(letter.answer, start + letter.start, start + letter.end)

    # `so it is even` gives an answer, while `17 are good` and `that is right` only comment on one.
    subject = clause[0][: start - clause.start()].rpartition(", ")[2] if clause else ""
    has_subject = subject and not re.search(r"\d|\b(?:that|this|which) \w+ $", subject, re.IGNORECASE)
    is_one_word = has_subject and phrase.isalpha() and not _COMMENT.fullmatch(phrase)
    is_name = (clause or start == 0) and _NAME.fullmatch(phrase)
    if spans and not (is_one_word or is_name):
        return math_mention(text, spans[-1])
    if not phrase or (start > 0 and not clause) or (clause and phrase in ("a", "i")):
        return None
    return Mention(_enclosed_answer(phrase), start, start + len(phrase))


def _is_definite(answer: Answer) -> bool:
    """Whether it is a letter or a value. `The answer is 2x` may only be a step."""
    return answer.kind == "choice" or (answer.is_math and is_constant(answer))


def _is_name(text: str, mention: Mention) -> bool:
    return bool(_NAME.fullmatch(text, mention.start, mention.end))


def _first_sentence(text: str) -> str:
    sentence = _SENTENCE.match(text)
    return sentence[0] if sentence else ""


def _last_sentence_start(text: str) -> int:
    """Where the last sentence starts. The full stop in `B. Lisbon` ends none, and a line goes on after a colon."""
    offset = max(0, len(text) - MAX_ANSWER_LENGTH)
    ends = re.finditer(r"(?<!\b[A-Z])(?<!\b(?:St|Mr|Dr|Mt|Jr))[.!?] |(?<!:)\n", text[offset:])
    return offset + max((end.end() for end in ends), default=0)
