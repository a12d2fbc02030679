"""Reading what follows a number: a scale such as `million`, and a unit such as `cm^2` or `apples`."""

from __future__ import annotations

import re
from fractions import Fraction

# For each dimension, a unit's spellings in the singular, and its size. The first spelling is the unit's name.
# A size only tells a restatement (`2 hours, or 120 minutes`) from a hedge: answers are not converted.
_MEASURES: dict[str, dict[str, float]] = {
    "length": {
        "mm millimeter millimetre": 0.001,
        "cm centimeter centimetre": 0.01,
        "m meter metre": 1,
        "km kilometer kilometre": 1000,
        "inch inche in": 0.0254,
        "ft foot feet": 0.3048,
        "yd yard": 0.9144,
        "mi mile": 1609.344,
    },
    "mass": {"mg milligram": 0.001, "g gram": 1, "kg kilogram kilo": 1000, "oz ounce": 28.3495, "lb pound": 453.592},
    "volume": {"ml milliliter millilitre": 0.001, "l liter litre": 1, "gal gallon": 3.78541},
    "time": {
        "ms millisecond": 0.001,
        "s sec second": 1,
        "min minute": 60,
        "h hr hour": 3600,
        "day": 86400,
        "week": 604800,
    },
    "calendar": {"month": 1, "year yr": 12},
    "angle": {"° deg degree": 1, "rad radian": 57.29578},
    "money": {"¢ cent": 0.01, "$ dollar usd": 1},
    "": {"% percent pct": 0.01, "‰": 0.001},
}
_UNCONVERTED = ["€ euro eur", "£ gbp", "¥ yen", "₹ rupee", "c celsius", "f fahrenheit", "k kelvin", "n newton"]
_UNCONVERTED += ["j joule", "w watt", "v volt", "hz hertz", "mol mole", "am", "pm", "unit"]
_SIZES = {
    spellings.split()[0]: (dimension, size)
    for dimension, units in _MEASURES.items()
    for spellings, size in units.items()
}
_NAMES = {
    spelling: spellings.split()[0]
    for spellings in (*(spellings for units in _MEASURES.values() for spellings in units), *_UNCONVERTED)
    for spelling in spellings.split()
}
_NAMES |= {"mph": "mi / h", "kph": "km / h", "kmph": "km / h", "per": "/", "/": "/"}
CURRENCIES = "$€£¥₹"

_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7}
_SCALES |= {"billion": 10**9, "trillion": 10**12, "grand": 10**3, "mn": 10**6, "mil": 10**6, "bn": 10**9}
_PARTS = {"third": 3, "fourth": 4, "fifth": 5, "tenth": 10, "hundredth": 100}
_PARTS |= {"thousandth": 10**3, "millionth": 10**6}
_POWER_BEFORE = {"square": "^2", "sq": "^2", "cubic": "^3"}
_POWER_AFTER = {"squared": "^2", "cubed": "^3"}

# Words that carry the sentence on, and so end a unit.
_GRAMMAR = (
    "or|and|to|but|not|nor|if|so|as|at|by|of|on|for|from|with|than|then|that|which|when|while|because|since|is|are|was|"
    "were|will|the|an|it|each|every|left|remain(?:s|ing)?|altogether|total|now|long|wide|tall|old|more|less|fewer|plus|"
    "equals?|times(?= \\.?\\d)|divided|between|go|do|up|we|he|unless|though|although|else|otherwise|"
    r"minus|maybe|perhaps|possibly|probably|either|versus|vs|through|exactly|pi|factorial|in(?= [A-Za-z\d])"
)
# One letter after a space is a unit if it is one of these. Any other is a variable.
_LETTER = r"(?:(?<= )[mgshlLNJWVK]|(?<=[/°])[A-Za-z]|(?<=° )[CF])"
_WORD = rf"(?!(?i:{_GRAMMAR})\b)(?:[ap]\.m\b\.?|sq\.|[^\W\d_]{{2,}}|{_LETTER})(?![^\W\d]|')"
_POWER = r"\^\{-?\d\}|\^-?\d|(?<=m)[23]\b"
UNIT = re.compile(rf"(?:[ -]?(?:[%‰°¢€£¥]|(?:/ ?|\\cdot )?{_WORD}(?:{_POWER})?)){{1,5}}")
_TOKEN = re.compile(rf"[%‰°¢€£¥/]|[^\W\d_]+|{_POWER}")


def parse_unit(text: str) -> tuple[Fraction, str] | None:
    """The scale and the unit's name in a `text` that `UNIT` matches: (1000, "m ^2") for `thousand square metres`.

    None if the words change the number in another way, as in `5 squared`.
    """
    words = [_singular(word) for word in _TOKEN.findall(text.lower().replace(".", "").replace(r"\cdot", ""))]
    scale = Fraction(1)
    while words and (words[0] in _SCALES or words[0] in _PARTS):
        word = words.pop(0)
        scale *= Fraction(_SCALES.get(word, 1), _PARTS.get(word, 1))
    if words and words[0] in _POWER_AFTER:
        return None

    names: list[str] = []
    pending_power: list[str] = []
    for word in words:
        if word in _POWER_BEFORE and word != words[-1]:
            pending_power = [_POWER_BEFORE[word]]
        elif word in _POWER_AFTER:
            names.append(_POWER_AFTER[word])
        elif word[-1].isdigit() or word[-1] == "}":
            names.append("^" + word.strip("^{}"))
        elif word not in _NAMES and names and is_measure(names[0]) and names[-1] != "/":
            break  # `12 cm apart`
        else:
            names += [_NAMES.get(word, word), *pending_power]
            pending_power = []
    if names and names[0] in CURRENCIES:
        return scale, names[0]  # `18 dollars per day` answers as `$18` does
    return scale, " ".join(names)


def is_measure(unit: str) -> bool:
    """Whether a unit's name starts with a known measure, such as `cm`, rather than with some noun."""
    return unit.partition(" ")[0] in _NAMES


def size_of(unit: str) -> tuple[str, float]:
    """A unit's dimension, and its size in that dimension. An unknown unit is a dimension of its own."""
    return _SIZES.get(unit, (unit, 1))


def _singular(word: str) -> str:
    return word if word in _NAMES or len(word) < 3 else word.removesuffix("s")
