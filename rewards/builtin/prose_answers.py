"""Finding an answer in sentences: after a statement such as `The answer is`, or else where the text ends."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from rewards.builtin.answer_parsing import INITIALS, MAX_ANSWER_LENGTH, Answer, as_words, parse_answer
from rewards.builtin.equivalence import announced_letter, restates
from rewards.builtin.hedges import is_denied, offers_another_choice
from rewards.builtin.mentions import LETTER, Candidate, Mark, Mention, letter_mentions, math_mention, math_spans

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
# Up to the end of a sentence, which the marks in `3.5`, `3! = 6`, `B. Lisbon` and `St. Louis` are not.
_SENTENCE = re.compile(r"(?:[^\n.!?]|[.!?](?=[^\s\"]| [\\*/=])|(?<=\b[A-Z])\.|(?<=\b(?:St|Mr|Dr|Mt|Jr))\.)*")
_REASON = re.compile(r",? (?:because|since)\b|, (?:which|as|not)\b| \((?:not|because|since)\b|\"[,}]")
_COMMENT = re.compile(  # a word after `is` that remarks on the answer
    r"not|correct|right|wrong|incorrect|valid|consistent|reasonable|helpful|all|it|left|as|below|given|found|"
    r"simple|easy|clear|obvious|straightforward|\w{3,}ed"
)

# A letter is a choice if punctuation or a reason follows it. In `B cells` and `(a)(b)` it is none.
_LEADING_LETTER = re.compile(
    rf"(?!{INITIALS})(?:(?i:option|choice|letter) )?{LETTER}"
    r"(?=$|[\n.,;:\"]|(?<=[)\]])(?! ?[-+*/^(\\=] ?[\d(])|!| [-—] \w\w| \(| (?:because|since|as|which|is|or|and|but)\b)"
)
_MAX_STATEMENTS = 64  # a sample that is stuck in a loop may repeat one thousands of times
_YES_OR_NO = re.compile(r"(?:yes|no|true|false)(?=[,.!\n]| because\b)", re.IGNORECASE)
_PICKED_LETTER = re.compile(  # `I choose B`, `B is correct`
    rf"(?:\b(?i:choose|pick|select|go with|be|option|choice|(?:so|thus|hence|therefore),?)|'s) "
    rf"(?P<before>{LETTER})(?=[.!]?$|[.:,)]? [A-Z])"
    rf"|(?P<after>{LETTER})(?:(?! is )[^.\n]){{0,30}} is (?:the )?(?:correct|right|best|answer)\b"
)
_LAST_PHRASE = re.compile(r".*(?:\b(?:is|are|was):?|\b[Ii]t's|:)\s(?P<phrase>.+)", re.DOTALL)
_NAME = re.compile(  # `Lisbon`, `the Nile`, `Apollo 11`
    r"(?!(?:So|Thus|Then|Hence|Therefore|Total|Sum|Answer|Result|About|Around|Approximately|Exactly|Only|Just|Maybe|"
    r"Not|Over|Under|Rs|USD)\b)(?:the )?(?:[A-Z][a-z.]+ ?){1,4}(?:(?<= )\d+(?:, \d{4})?)?"
)


def whole_answer(content: str) -> Answer:
    """All of `content` as one answer. It is mere words if it holds two, as `3 = 5` and `A) Rome, B) Lisbon` do."""
    answer = parse_answer(content)
    values = re.split(r",? or |=|\\approx", re.sub(r"^[A-Za-z] ?=", "", content[:MAX_ANSWER_LENGTH]))
    forms = [parse_answer(value) for value in values]
    if len(forms) > 1 and all(form.kind == "number" for form in forms):
        if all(restates(forms[0], form) for form in forms[1:]):  # `1/2 or 0.5`
            return answer if answer.kind == "number" else forms[0]
        if " or " not in content:
            return Answer("words", as_words(content))
    if answer.kind == "choice":
        letter = _LEADING_LETTER.match(content)
        has_another = letter and offers_another_choice(answer.value, content[letter.end() :])
        if has_another or re.search(r"^or\b|\b(?:maybe|perhaps|is (?:not|wrong|incorrect))\b", answer.label):
            return Answer("words", as_words(content))
    return answer


def stated_answers(text: str) -> Iterator[Candidate]:
    """Each answer that follows `The answer is`, `Answer:`, `####` or the like."""
    for announcement in list(_ANNOUNCEMENT.finditer(text))[-_MAX_STATEMENTS:]:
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
        stated = _opening_answer(rest, sentence, has_verb=bool(announcement["verb"] or announcement["hashes"]))
        if stated:
            wording = as_words(_REASON.split(sentence)[0])
            yield Candidate(stated.answer, start + stated.start, start + stated.end, Mark.STATEMENT, wording)


def _opening_answer(rest: str, sentence: str, has_verb: bool) -> Mention | None:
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
    # Where numbers follow, a longer phrase is taken for the start of the working.
    is_short = len(phrase.split()) <= (3 if has_verb else 1)
    is_answer = not is_sentence and (is_short or spans or not has_later_numbers)
    return Mention(parse_answer(phrase), 0, len(phrase)) if is_answer or _NAME.fullmatch(phrase) else None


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


def unmarked_answer(text: str) -> Candidate | None:
    """The answer of a text without marks: a choice that it opens or ends with, its last words, or its last number."""
    mention = _picked_letter(text) or _sole_opening_choice(text) or _last_value(text)
    if mention is None:
        return None
    announcement = _ANNOUNCEMENT.match(text)
    wording = as_words(text[announcement.end() :] if announcement else text)
    return Candidate(mention.answer, mention.start, mention.end, Mark.NONE, wording)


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
    ends_with_name = (clause or start == 0) and _NAME.fullmatch(phrase)
    if spans and not (is_one_word or ends_with_name):
        return math_mention(text, spans[-1])
    if not phrase or (start > 0 and not clause) or (clause and phrase in ("a", "i")):
        return None
    return Mention(whole_answer(phrase), start, start + len(phrase))


def is_name(text: str, mention: Mention) -> bool:
    """Whether `mention` is written as a name is, which prose after `The answer is` would not be."""
    return bool(_NAME.fullmatch(text, mention.start, mention.end))


def _first_sentence(text: str) -> str:
    sentence = _SENTENCE.match(text)
    return sentence[0] if sentence else ""


def _last_sentence_start(text: str) -> int:
    """Where the last sentence starts. The full stop in `B. Lisbon` ends none, and a line goes on after a colon."""
    offset = max(0, len(text) - MAX_ANSWER_LENGTH)
    ends = re.finditer(r"(?<!\b[A-Z])(?<!\b(?:St|Mr|Dr|Mt|Jr))[.!?] |(?<!:)\n", text[offset:])
    return offset + max((end.end() for end in ends), default=0)
