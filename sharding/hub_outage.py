"""Telling an outage of the Hugging Face Hub from a wrong name or a missing login."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from sharding.errors import RunError, UserError

log = logging.getLogger("policy_zoo")

_NO_ANSWER = "did not answer"
_REMEDY = "Check the network and https://status.huggingface.co, and try again later."


@contextmanager
def explain_hub_outage(what_failed: str, remedy: str = "") -> Iterator[None]:
    """Raise a `RunError` that names the outage, if the block fails because the Hub is down or limits its rate.

    Any other error passes through. If the block succeeds although the Hub failed to give a file, this warns.

    Args:
        what_failed: The start of the message, such as "Cannot load a model from 'gpt2'".
        remedy: What the user can do, beside waiting.
    """
    from huggingface_hub import constants

    with _failed_downloads() as failures:
        try:
            yield
        except (RunError, UserError):  # they name their cause already
            raise
        except Exception as error:
            symptom = _symptom(error, failures)
            if symptom is None:
                raise
            cause = f"the Hub at {constants.ENDPOINT} {symptom}, so it has an outage or is out of reach"
            raise RunError(f"{what_failed}: {cause}.\n{_REMEDY} {remedy}".rstrip()) from error
    if failures:
        names = sorted({path.rpartition("/")[2] for path in failures})
        log.warning(
            "The Hub has an outage: it %s for %s. Cached copies are used, and a file that has none is left out.",
            next(iter(failures.values())),
            ", ".join(names),
        )


@contextmanager
def _failed_downloads() -> Iterator[dict[str, str]]:
    """Watch the Hub's client. The value has the symptom for each file whose last request failed, by its URL's path.

    transformers takes a file that it could not fetch for one that does not exist, so its errors do not tell.
    """
    from huggingface_hub import get_session

    failures: dict[str, str] = {}

    def on_request(request: Any) -> None:
        if "/resolve/" in request.url.path:
            failures[request.url.path] = _NO_ANSWER

    def on_response(response: Any) -> None:
        path = response.request.url.path
        if failures.pop(path, None) and _is_outage(response.status_code):
            failures[path] = _answered(response.status_code)

    hooks = get_session().event_hooks
    hooks["request"].append(on_request)
    hooks["response"].append(on_response)
    try:
        yield failures
    finally:
        hooks["request"].remove(on_request)
        hooks["response"].remove(on_response)


def _symptom(error: BaseException | None, failed_downloads: dict[str, str]) -> str | None:
    """What the Hub did, by `error` and its causes, or None if it is not at fault."""
    while error is not None:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status and _is_outage(status):
            return _answered(status)
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return None
        # By name, as the client is httpx or httpx2, depending on the version of huggingface_hub.
        if any(kind.__name__ in ("NetworkError", "TimeoutException", "ProtocolError") for kind in type(error).__mro__):
            return _NO_ANSWER
        error = error.__cause__ or error.__context__
    return next(iter(failed_downloads.values()), None)


def _is_outage(status: int) -> bool:
    return status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in (
        HTTPStatus.REQUEST_TIMEOUT,
        HTTPStatus.TOO_MANY_REQUESTS,
    )


def _answered(status: int) -> str:
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return "answered 429 (rate limit)"
    return f"answered {status}"
