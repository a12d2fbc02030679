"""Finding the final answer in a completion, or in a worked solution that serves as the gold."""

from __future__ import annotations

import re

# `\boxed{`, an escaped character such as `\{`, or a brace.
_BRACE_TOKEN = re.compile(r"\\boxed\s*\{|\\.|[{}]")
# The inside of an <answer> tag that holds no other opening tag.
_ANSWER_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
# The rest of the line after exactly four hashes, which is how GSM8K marks its answers.
_AFTER_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(\S.*)")
# The inside of a `$...$` that has `\pi` or `\sqrt`, if no digit follows it in the text.
_CLOSING_FORMULA = re.compile(r"\$([^$]*\\(?:pi|sqrt)[^$]*)\$\D*$")


def after_thinking(text: str) -> str:
    """What follows the last `</think>` in `text`, or all of it if there is none."""
    return text.rpartition("</think>")[2]


def marked_answer(text: str) -> str | None:
    r"""What the last closed `\boxed{}` in `text` holds, or else its last `<answer>` tag. None if it has neither."""
    boxed = _last_boxed(text)
    if boxed is not None:
        return boxed
    tagged = _ANSWER_TAG.findall(text)
    return tagged[-1] if tagged else None


def final_answer(text: str) -> str:
    """The marked answer in `text`, or else what follows its last `####`, or else all of it."""
    marked = marked_answer(text)
    if marked is not None:
        return marked
    after_hashes = _AFTER_HASHES.findall(text)
    return after_hashes[-1] if after_hashes else text


def closing_formula(text: str) -> str | None:
    r"""The formula with `\pi` or `\sqrt` at the end of `text`, or None.

    Such a formula has to be taken in full, because its last number is not its value: `$2\pi$` is not 2.
    """
    match = _CLOSING_FORMULA.search(text)
    return match[1] if match else None


def _last_boxed(text: str) -> str | None:
    r"""The inside of the `\boxed{}` that closes last. Braces nest, so one regular expression cannot find it."""
    open_braces: list[int | None] = []  # where each open box's content starts, or None for an ordinary brace
    last_box = None
    for match in _BRACE_TOKEN.finditer(text):
        token = match[0]
        if token.startswith(r"\boxed"):
            open_braces.append(match.end())
        elif token == "{":
            open_braces.append(None)
        elif token == "}" and open_braces:
            start = open_braces.pop()
            if start is not None:
                last_box = slice(start, match.start())
    return None if last_box is None else text[last_box]
