"""Taking Markdown and LaTeX's typesetting out of a text, so that each symbol has one spelling."""

from __future__ import annotations

import re
import unicodedata

_SYMBOLS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{FRACTION SLASH}": "/",
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "\N{LOGICAL OR}": " or ",
        "\N{UNION}": r"\cup ",
        "\N{IDEOGRAPHIC FULL STOP}": ". ",
        "“": '"',
        "”": '"',
        "÷": r"\div ",
        "·": r"\cdot ",
        "π": r"\pi ",
        "∞": r"\infty ",
        "≠": r"\ne ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "±": r"\pm ",
        "≈": r"\approx ",
        "`": "",
        "\r": "",
    }
)

# Unicode's normal form would turn `2³` into 23, and `3½` into 31/2.
_SUPERSCRIPT = re.compile("[⁻⁰¹²³⁴-⁹]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")

_BRACED = r"(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*"  # the inside of braces, with up to two more levels
_FONT = re.compile(rf"\\(?:text(?:bf|it|rm|tt|normal)?|math(?:bf|it|rm|sf)|mbox|boldsymbol|emph) ?\{{({_BRACED})\}}")

# Pandoc's rule tells `$x$` from two prices: no space inside either dollar sign, and no digit after the second.
_INLINE_MATH = r"(?<!\\)\$(?!\s)((?:\\\$|[^$\n])+?)(?<![\s\\])\$(?!\d)"

_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\d )quarter(s?) of\b", r"fourth\1 of"),  # without `of`, they may be coins
        (r"<<[^<>\n]*>>", ""),  # GSM8K's calculator notes
        (r"</?(?!answer>)(?:[biup]|[a-z_|]{2,})>", " "),  # HTML's tags and the like
        (r"\$\$|(?<!\\)\\[][]|\\(?:begin|end)\{(?:align|equation|gather)\w*\*?\}", " "),
        (_INLINE_MATH, r"\1"),
        (r"(?<!\\)\\[()]|\\(?:left|right|displaystyle)(?![a-z])|\\! ?|&(?= ?=)", ""),
        (r"\\(?=[$%])", ""),
        (r"\$(?! ?-?\.?\d)", ""),  # the dollar signs that remain are those of prices
        (r"(?<=\d)\*\*(?=\d)", "^"),
        (r"\*\*|__", ""),
        (r"(?<![\w)])([*_])(\w[^*_\n]*)(?<! )\1(?![\w(])", r"\2"),  # italics
        (r"(?<=\d)(?:\{,\}|\\,)(?=\d{3})", ","),
        (r"(?<!\\)\\(?:[,;: ]|q?quad)", " "),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\fbox", r"\\boxed"),
        (r"\\boxed +([^\s{]+)", r"\\boxed{\1}"),
        (r"\^ ?(?:\\circ|\{\\circ\})|\\degree", "°"),
        (r"(?:√|(?<!\\)sqrt) ?(?:\(([^()]*)\)|(\d+(?:\.\d+)?|\w))", r"\\sqrt{\1\2}"),
        (r"√", r"\\sqrt "),
        (r"\+/-|\+-|\bplus or minus\b", r"\\pm "),
        (r"(?<![\d)])!=|=/=|<>|\\not ?=|\\neq", r"\\ne "),  # but `3!=6` has a factorial
        (r"\\(?:lor|vee)\b|\band/or\b", " or "),
        (r"\bper cent\b", "percent"),
        (r"(?<!\w)'(\w[^'\n]*)'(?!\w)", r'"\1"'),
        (r"\\(?:Rightarrow|implies|therefore)\b|=>|[⇒∴]", " so "),
        (r"\b[Nn]egative (?=\d)", "-"),
        (r"[ \t]+", " "),
        (r"\s*\n\s*", "\n"),
    )
]


def plain_text(text: str) -> str:
    r"""The text without fonts, math delimiters and blank lines. `\boxed{}`, <answer> tags and formulas stay."""
    text = _SUPERSCRIPT.sub(r"^{\g<0>}", text)
    text = _VULGAR_FRACTION.sub(r" \g<0>", text)
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS)
    for _ in range(2):  # for `\textbf{\text{B}}`
        text = _FONT.sub(_without_font, text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()


def _without_font(match: re.Match[str]) -> str:
    r"""A space keeps the unit in `5\text{m}` from becoming a variable."""
    content = match[1]
    return f" {content}" if content[:1].isalpha() else content
