"""Showing text from data, rewards and models without letting it control the terminal.

It is here because every package may import `sharding`.
"""

from __future__ import annotations

import re
import sys
import traceback
import warnings

_CONTROL_CHARACTER = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f"  # C0 and C1, without the tab and the line feed
    r"\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"  # these reorder the text around them
    r"\u2028\u2029"  # line and paragraph separators
    r"\ud800-\udfff]"  # undecoded bytes of a file's name, which can be written out as C1 again
)


def printable(text: str) -> str:
    """`text` with each control character and bidi override as its Python escape. Tabs and line feeds stay."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_python_output() -> None:
    """From now on, make this process's warnings and uncaught exceptions `printable`. It is for commands to call."""
    warnings.formatwarning = lambda message, *_, **__: printable(f"Warning: {message}\n")
    if sys.excepthook is sys.__excepthook__:  # a script may have installed a crash reporter
        sys.excepthook = _print_traceback


def _print_traceback(_kind: object, error: BaseException, _traceback: object) -> None:
    sys.stderr.write(printable("".join(traceback.format_exception(error))))
