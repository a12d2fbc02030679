"""Whether the words around an answer deny it, make it a bound, or offer another beside it."""

from __future__ import annotations

import re
from dataclasses import replace

from rewards.builtin.answer_parsing import Answer, parse_answer
from rewards.builtin.equivalence import restates
from rewards.builtin.mentions import LETTER, Mention, mentions_like
from rewards.builtin.unit_parsing import is_measure

_BEFORE = 200  # characters before an answer that can qualify it
_AFTER = 2000  # and after it


def _pattern(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


# Words that may stand between a qualifier and the answer that it applies to.
_FILLER = (
    r"(?:[ ,:(\[$\"]|\b(?:it|that|this|the|correct|final|answer|result|is|be|equals?|to|could|might|may|would|should|"
    r"also|even|well|just|exactly|about|approximately|roughly|around|option|choice|simply|equivalently|rather|else|"
    r"maybe|perhaps|possibly)\b|'s\b|\\approx|\\boxed\{|<answer>)*"
)
_DOUBT = r"\b(?:maybe|perhaps|possibly|probably|alternatively|otherwise|(?:could|might|may|can)(?: also| well)? be)\b"

# `not 5`, `I do not think it is 5`, `if the answer is 5`
_DENIED = _pattern(
    r"(?:\b(?:not|never|cannot|nor|neither|except|(?:other|rather) than|instead of|anything but|rules? out|eliminate)"
    rf"|n't|\\ne)(?: have| get| choose| pick)?{_FILLER}$"
    r"|(?:\bnot|n't) (?:think|believe|say|sure|true|know)\b[^.,;\n]*$"
    rf"|\b(?:if|whether|suppose|assum(?:e|ing)|doubt|wrong|incorrect)(?: that)?(?: the)? answer{_FILLER}$"
)
_WITHDRAWN = _pattern(  # `5 is wrong`, `5. No, that is not it`
    r" \((?:wrong|incorrect)\b|(?:[ .,()]+(?:(?:but|no|wait),? )*(?:that|this|which))? ?"
    r"(?:(?:is|'s|would be) (?:wrong|incorrect)|(?:is not|'s not|isn't|cannot be) (?:the answer|correct|right|it)\b)"
)
_BOUND_BEFORE = _pattern(
    r"(?:\b(?:than|at least|at most|(?<!rounds )(?<!rounded )up to|over|under|above|below|between|exceeds?|minus|twice|"
    r"(?:half|multiple|factor|root|square|power) of|divisible by)) \$?$"
)
_NEEDED = _pattern(r"\b(?:needs?|needed|must|requires?|can)\b[^.\n]*(?:at least|at most|up to) \$?$")
_BOUND_AFTER = _pattern(
    r" ?(?:\\(?:pm|mp)(?![a-z])|and (?:a half|above|below|up|over)\b|at (?:least|most)\b|give or take|\+$)"
)

_OR_BEFORE = _pattern(rf"\b(?:or|versus|vs\.?)\b{_FILLER}$")
_OR_AFTER = _pattern(  # in the same sentence, or as a short one of its own
    rf"(?:(?: [a-z]+){{0,2}}[ ,;(]*|[.!?]?\s(?=or[ ,][^.\n]{{0,40}}(?:[.\n]|$)))\b(?:or|vs)\b{_FILLER}"
)
_RANGE = _pattern(r" ?(?:to|through|-|—|\.\.+|~|/|\|) ?")
_LIST = _pattern(rf"[\s,;.&()]*(?:(?:and|also|as well as)\b{_FILLER})?(?:[-*] )?")
_OPENS_CLAUSE = _pattern(r"\b(?:after|in|for|with|at|of|on|from) \$?$")  # `After 3 days, 5 remain`
_ENDS_ITEM = _pattern(r"[ .)]*(?:$|\n|[,;]|(?:or|and)\b)|\. (?=\d)")
_REMARK = _pattern(r"\d ?(?:[-+*x]|\\times|\\cdot)|mod")  # a calculation, or the modulus after a residue
_DOUBTED = _pattern(rf"{_DOUBT}{_FILLER}$")
_CORRECTED = _pattern(rf"(?:\b(?:actually|wait|sorry|oops|I mean)|[.,] no,){_FILLER}$")
_ALSO_RIGHT = _pattern(
    r" ?(?:is also|is (?:correct|right)\)|(?:could|might|may) also|also works|is (?:possible|correct|right) too)"
)
_CONDITION = _pattern(r",? \(?(?:if|unless|but|though|although|else|otherwise)\b(?:[^.\n]|\.\d)*")
_CLAIM = r"(?:it is|it's|(?:\w+ )?(?:answer|guess) ?\d?:) "
_CLAIMED_TWICE = _pattern(rf"(?:^|[.\n] ?){_CLAIM}(?P<other>(?:[^.,\n]|\.\d){{1,20}})[.,\n]\s?{_CLAIM}$")
_OTHER_WORDS = _pattern(
    r"\b(?:maybe|perhaps|possibly|(?:could|might|may) also be|(?:it|answer) (?:could|might) be|"
    r"(?:actually|wait|sorry),? it(?:'s| is))\b"
)

# A choice's text, and then another letter: `) Rome, B`. An explanation may name other letters.
_EXPLAINS = r"\b(?:because|since|as|not|but|while|whereas|unlike|than|both|neither|explanation|wrong|incorrect)\b|n't"
_NEXT_CHOICE = re.compile(
    rf"[.:]?(?:(?!(?i:{_EXPLAINS}))[^\n.]){{0,80}}?"
    rf"(?:(?:\bor|\band|[,;/&]) ?(?i:option )?(?={LETTER})|\s(?=\(?[A-Z][.)])|\s(?=[A-Z](?:$|\s[A-Z]\b|\n)))"
)
_CHOICE_IN_ASIDE = re.compile(  # ` (C is also correct)`
    r" \([^()\n]{0,40}?\b(?P<letter>[A-Z]) (?:is|may be|could be) (?:also |the )?(?:correct|right|possible|answer)"
)


def is_denied(text: str, mention: Mention) -> bool:
    """Whether `text` says that the answer in `mention` is wrong, or only supposes it."""
    return bool(_DENIED.search(_before(text, mention)) or _WITHDRAWN.match(text, mention.end))


def is_hedged(text: str, mention: Mention, is_marked: bool) -> bool:
    """Whether `text` leaves room for another answer than that in `mention`.

    Args:
        text: The completion, which `plain_text` has cleaned.
        mention: Its answer.
        is_marked: Whether that is in a box or in tags, which set it apart from the numbers that lead up to it.
    """
    answer = mention.answer
    before = _before(text, mention)
    after = text[mention.end : mention.end + _AFTER]
    if re.search(r"(?:^|[ ={])-$", before):  # a sign outside the box
        return True
    if _BOUND_AFTER.match(after) or (after.startswith("?") and not is_marked):
        return True
    is_result = not is_marked and "=" in text[mention.start : mention.end]
    if not (is_marked or is_result) and _BOUND_BEFORE.search(before) and not _NEEDED.search(before):
        return True
    if not is_marked and _has_other_case(answer, after):
        return True
    if _has_rival_before(text, mention, is_marked) or _has_rival_after(answer, after):
        return True
    is_a_guess = _DOUBTED.search(before)
    if is_a_guess and _guesses_another(answer, before[: is_a_guess.start()]):
        return True
    return _guesses_another(answer, after)


def offers_another_choice(letter: str, after: str) -> bool:
    """Whether the text `after` a choice's `letter` goes on to another, as in `) Rome or B) Lisbon`."""
    aside = _CHOICE_IN_ASIDE.match(after)
    if aside and aside["letter"] != letter:
        return True
    separator = _NEXT_CHOICE.match(after)
    if not separator:
        return False
    line = after[separator.end() :].partition("\n")[0]
    is_discussed = re.match(
        r"[^.]{0,3}\.?[^.]*?\b(?:is|are|was) (?!(?:also|the answer|correct|right|possible)\b)", line
    )
    is_offered = re.search(r"\bor\b", separator[0]) or not is_discussed
    return line.strip("([")[:1].upper() != letter and bool(is_offered)


def _before(text: str, mention: Mention) -> str:
    return text[max(0, mention.start - _BEFORE) : mention.start]


def _has_rival_before(text: str, mention: Mention, is_marked: bool) -> bool:
    """Whether the answer ends a list, a range or a choice between several."""
    answer = mention.answer
    before = _before(text, mention)
    if _is_calculation(answer) and not is_marked:  # `half as many, or 6 / 2 = 3`
        return False
    earlier_claim = _CLAIMED_TWICE.search(before)  # `It is 3. It is 5.`
    if earlier_claim:
        claimed = parse_answer(earlier_claim["other"])
        if claimed.kind == answer.kind and _is_rival(claimed, answer):
            return True
    variable = re.search(r"\b([A-Za-z]) ?= ?$", before)  # in `x = \boxed{5}`
    if variable:
        answer = replace(answer, left_side=variable[1])
        before = before[: variable.start()]
    other = next(mentions_like(answer, before, backwards=True), None)
    gap = before[other.end :] if other else before

    connective = _OR_BEFORE.search(gap)
    if connective:
        if other and len(gap[: connective.start()].split()) <= 3:
            return _is_rival(other.answer, answer)
        return not (is_marked and answer.is_math)  # `the number of pairs, or \boxed{5}`
    if other is None:
        return False

    if not is_marked and "=" in text[mention.start : mention.end]:  # the result in `9 eggs and tax = $18`
        is_listed = False
    elif is_marked:
        is_listed = gap in (" to ", " through ", " and ") and other.answer.kind != "formula"
    elif "\n" in gap:
        is_alone_on_line = re.search(r"(?:^|\n|: )(?:[-*] )?$", before[: other.start])
        is_listed = bool(is_alone_on_line and _LIST.fullmatch(gap))
    else:
        is_next_clause = gap == ", " and _OPENS_CLAUSE.search(before[: other.start])
        is_next_sentence = gap == ". " and re.search(r"[A-Za-z=]", before)
        is_after_verb = gap == " " and other.answer.unit and not is_measure(other.answer.unit)  # `2 makes 5`
        is_listed = bool(_RANGE.fullmatch(gap) or _LIST.fullmatch(gap))
        is_listed &= not (is_next_clause or is_next_sentence or is_after_verb)
    return is_listed and _is_rival(other.answer, answer)


def _has_rival_after(answer: Answer, after: str) -> bool:
    """Whether the answer starts a list, a range or a choice between several."""
    if answer.kind == "choice" and offers_another_choice(answer.value, after):
        return True
    connective = _OR_AFTER.match(after)
    if connective:
        other = next(mentions_like(answer, after[connective.end() :][:_BEFORE]), None)
        return other is None or other.start > 0 or _is_rival(other.answer, answer)

    without_dash = re.sub(r"^( ?)[-/]", r"\1 ", after[:_BEFORE])  # it is no minus sign
    other = next(mentions_like(answer, without_dash), None)
    if other is None or answer.kind == "words" or other.answer.left_side:
        return False
    gap = after[: other.start]
    is_listed = _LIST.fullmatch(gap) and _ENDS_ITEM.match(after, other.end)
    is_remark = other.answer.kind == "formula" and _REMARK.search(other.answer.value)
    return bool(_RANGE.fullmatch(gap) or is_listed) and not is_remark and _is_rival(other.answer, answer)


def _has_other_case(answer: Answer, after: str) -> bool:
    """Whether the sentence goes on to another answer, as in `7 if n is even, else 8`."""
    condition = _CONDITION.match(after)
    clause = condition[0] if condition else ""
    return any(
        not is_denied(clause, other) and _is_rival(other.answer, answer) for other in mentions_like(answer, clause)
    )


def _guesses_another(answer: Answer, text: str) -> bool:
    """Whether `text` says that some other answer might be right."""
    if answer.kind == "words":
        return bool(_OTHER_WORDS.search(text))
    for other in mentions_like(answer, text):
        before = _before(text, other)
        is_offered = _DOUBTED.search(before) or _CORRECTED.search(before) or _ALSO_RIGHT.match(text, other.end)
        if is_offered and not _is_calculation(other.answer) and _is_rival(other.answer, answer):
            return True
    return False


def _is_calculation(answer: Answer) -> bool:
    return bool(re.search(r"\d", answer.left_side))


def _is_rival(other: Answer, answer: Answer) -> bool:
    """Whether `other` is a different answer. A step such as the first half of `2x = 10, or x = 5` is none."""
    if answer.left_side and other.left_side and answer.left_side != other.left_side:
        return False
    return not restates(other, answer)
