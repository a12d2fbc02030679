"""Runs that use the Hub, in a process of their own, as its libraries read HF_ENDPOINT when they are imported.

It reads a JSON dict of named settings, and prints how the run with each has ended.
"""

import io
import json
import logging
import sys
from types import SimpleNamespace

from huggingface_hub.utils import _http

from algos import DPO, GRPO, train


def only_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1":
        raise SystemExit(f"A test tried to reach {arguments[0]}.")


def ending(settings):
    log = io.StringIO()
    logging.getLogger("policy_zoo").handlers = [logging.StreamHandler(log)]
    try:
        train(GRPO() if "reward_funcs" in settings else DPO(), **settings)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return f"Finished: {log.getvalue()}"


if __name__ == "__main__":
    sys.addaudithook(only_loopback)
    _http.time = SimpleNamespace(**vars(_http.time) | {"sleep": lambda _: None})  # the client's waits between retries
    print(json.dumps({name: ending(settings) for name, settings in json.load(sys.stdin).items()}))
