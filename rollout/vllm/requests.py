"""Our requests in vLLM's terms, and its results in ours."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from rollout.base import Request, Sampling
from rollout.groups import Completion
from sharding import RunError, UserError

RAW, PROCESSED = "raw_logprobs", "processed_logprobs"  # before all of the sampling settings, or after all of them


def best_mode(sampling: Sampling) -> str:
    """vLLM has no log-probs that are after the temperature and before top-k."""
    return PROCESSED if sampling == Sampling(temperature=sampling.temperature) else RAW


def check_sampling(sampling: Sampling, mode: str) -> None:
    if sampling.temperature < 0.01:
        raise UserError("vLLM takes any temperature below 0.01 for 0.01. Raise --temperature, or use --rollout torch.")
    if mode not in (RAW, best_mode(sampling)):
        raise UserError(
            f"vLLM runs with --logprobs-mode {mode}, whose values are not those of the whole distribution under "
            f"these sampling settings. Start it with --logprobs-mode {RAW}."
        )


@dataclass(frozen=True)
class Batch:
    """One vLLM request for each completion. Its own `n` gives sample i the seed + i, which other prompts may have."""

    requests: Sequence[Request]
    sampling: Sampling
    end_tokens: Collection[int]
    mode: str

    def __post_init__(self) -> None:
        check_sampling(self.sampling, self.mode)

    @property
    def jobs(self) -> list[tuple[list[int], dict[str, Any]]]:
        """Each one's prompt and parameters. Nothing is left to vLLM's defaults, or to the model's."""
        shared = vars(self.sampling) | {
            "n": 1,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "ignore_eos": True,
            "stop_token_ids": sorted(self.end_tokens),
            "logprobs": 0,
        }
        return [
            (r.prompt_ids, shared | {"max_tokens": r.max_tokens} | ({"temperature": 0} if s is None else {"seed": s}))
            for r in self.requests
            for s in r.seeds
        ]

    def results(self, outputs: Iterable[tuple[list[int], list[float]]]) -> list[list[Completion]]:
        """`outputs` are each job's token ids and log-probs."""
        outputs = iter(outputs)
        return [[self._completion(r, *output) for output in islice(outputs, len(r.seeds))] for r in self.requests]

    def _completion(self, request: Request, ids: list[int], logps: list[float]) -> Completion:
        finished = bool(ids) and ids[-1] in self.end_tokens
        if len(ids) != len(logps) or not (finished or len(ids) == request.max_tokens):
            raise RunError(
                f"vLLM ended a sample after {len(ids)} of {request.max_tokens} tokens, without an end token. "
                "See its log, and start a server with --generation-config vllm."
            )
        end = next((index + 1 for index, logp in enumerate(logps) if not math.isfinite(logp)), len(ids))
        finished = finished and end == len(ids)
        return Completion(ids[:end], finished=finished, sampling_logps=logps[:end], untempered=self.mode == RAW)
