"""Recognizing from a reward's exception that a service which it calls, such as a judge, is busy or out of reach."""

from __future__ import annotations

import re
import subprocess
import traceback

# Every HTTP client has exception classes of its own, but their names and messages share these words.
_OUTAGE_WORDS = re.compile(
    r"\b(408|429|50[0234]|529)\b|rate.?limit|too many requests|throttl|quota"
    r"|overloaded|\bbusy\b|unavailable|\bis down\b|connect|timed? ?out",
    re.IGNORECASE,
)
# These come from the function's own code or input, whatever their message happens to contain.
_LOCAL_ERRORS = (
    ArithmeticError,
    AttributeError,
    ImportError,
    LookupError,
    NameError,
    TypeError,
    subprocess.SubprocessError,
)


def looks_like_outage(error: BaseException) -> bool:
    """Whether `error`, or one that led to it, reports a rate limit, a server's error or a failed connection."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    return any(map(_reports_outage, chain))


def _reports_outage(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):  # from an asyncio.TaskGroup
        return any(map(looks_like_outage, error.exceptions))
    if isinstance(error, _LOCAL_ERRORS):
        return False
    return _OUTAGE_WORDS.search("".join(traceback.format_exception_only(error))) is not None
