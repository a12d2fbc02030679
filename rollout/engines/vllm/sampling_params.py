"""Translating our requests into vLLM's sampling parameters, and vLLM's outputs into Completions."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from rollout.engines.servers.inference_server import SampleRequest
from rollout.groups import Completion
from rollout.interface import Request, Sampling
from rollout.text.stop_strings import StopStrings
from sharding import RunError, UserError

# The values of vLLM's `logprobs_mode` that we can use.
RAW_LOGPROBS = "raw_logprobs"  # before any of the sampling settings, so at temperature 1
PROCESSED_LOGPROBS = "processed_logprobs"  # after all of them

VllmInput = tuple[list[int], dict[str, Any]]  # one completion's prompt ids and sampling parameters
VllmOutput = tuple[list[int], list[float]]  # its token ids and their log-probs


def best_logprobs_mode(sampling: Sampling) -> str:
    """The `logprobs_mode` that comes closest to what the trainer computes, given the `sampling` settings.

    The trainer's log-probs are after the temperature, but without top-k and the other settings. vLLM has no such mode,
    so its processed log-probs match only if the temperature is the sole setting.
    """
    sets_only_temperature = sampling == Sampling(temperature=sampling.temperature)
    return PROCESSED_LOGPROBS if sets_only_temperature else RAW_LOGPROBS


def check_sampling(sampling: Sampling, logprobs_mode: str) -> None:
    """Raise UserError unless an engine in `logprobs_mode` can sample with `sampling` and give usable log-probs."""
    if sampling.temperature < 0.01:
        raise UserError(
            "vLLM treats any temperature below 0.01 as 0.01. Raise --temperature or --eval_temperature from "
            f"{sampling.temperature:g}, or use --rollout torch."
        )
    if logprobs_mode not in (RAW_LOGPROBS, best_logprobs_mode(sampling)):
        raise UserError(
            f"vLLM runs with --logprobs-mode {logprobs_mode}, whose values are not those of the full distribution "
            f"under these sampling settings. Start it with --logprobs-mode {RAW_LOGPROBS}."
        )


def sampling_parameters(request: SampleRequest) -> dict[str, Any]:
    """vLLM's parameters for one completion. None is left to vLLM's defaults, or to the model's.

    vLLM's own `n` is not used, because it gives sample i the seed `seed + i`, which another prompt's sample may have.
    """
    parameters = vars(request.sampling) | {
        "n": 1,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "ignore_eos": True,  # only our end tokens stop a sample
        "stop_token_ids": sorted(request.end_tokens),
        "logprobs": 0,  # the sampled token's, and no alternatives
        "max_tokens": request.max_tokens,
    }
    if request.seed is None:
        return parameters | {"temperature": 0}  # greedy
    return parameters | {"seed": request.seed}


def completion_of(request: SampleRequest, output: VllmOutput) -> Completion:
    """The Completion that vLLM's `output` for `request` stands for."""
    ids, logps = output
    completion = request.completion(ids, logps)
    if completion is None:
        raise RunError(
            f"vLLM ended a sample after {len(ids)} of {request.max_tokens} tokens, without an end token. "
            "See its log, and start a server with --generation-config vllm."
        )
    return completion


@dataclass(frozen=True)
class VllmBatch:
    """The requests of one `generate` call, as one vLLM request for each completion.

    vLLM's own `n` is not used, because it gives sample i the seed `seed + i`, which another prompt's sample may have.
    """

    requests: Sequence[Request]
    sampling: Sampling
    end_tokens: Collection[int]
    logprobs_mode: str
    stop_strings: StopStrings | None = None

    def __post_init__(self) -> None:
        check_sampling(self.sampling, self.logprobs_mode)

    def inputs(self) -> list[VllmInput]:
        """Each completion's prompt and sampling parameters. None is left to vLLM's defaults, or to the model's."""
        shared_parameters = vars(self.sampling) | {
            "n": 1,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "ignore_eos": True,  # only our end tokens stop a sample
            "stop_token_ids": sorted(self.end_tokens),
            "logprobs": 0,  # the sampled token's, and no alternatives
        }
        inputs = []
        for request in self.requests:
            for seed in request.seeds:
                parameters = shared_parameters | {"max_tokens": request.max_tokens}
                if seed is None:
                    parameters["temperature"] = 0  # greedy
                else:
                    parameters["seed"] = seed
                inputs.append((request.prompt_ids, parameters))
        return inputs

    def completions(self, outputs: Iterable[VllmOutput]) -> list[list[Completion]]:
        """Each request's completions, from vLLM's `outputs` in the order of `inputs()`."""
        remaining = iter(outputs)
        results = []
        for request in self.requests:
            request_outputs = islice(remaining, len(request.seeds))
            results.append([self._completion(request, ids, logps) for ids, logps in request_outputs])
        return results

    def _is_stopped(self, ids: list[int]) -> bool:
        return self.stop_strings is not None and self.stop_strings.length(ids) is not None

    def _completion(self, request: Request, ids: list[int], logps: list[float]) -> Completion:
        has_end_token = bool(ids) and ids[-1] in self.end_tokens
        if len(ids) != len(logps) or not (has_end_token or len(ids) == request.max_tokens or self._is_stopped(ids)):
            raise RunError(
                f"vLLM ended a sample after {len(ids)} of {request.max_tokens} tokens, without an end token. "
                "See its log, and start a server with --generation-config vllm."
            )
        # As `Rollout.generate` requires, a completion ends at its first log-prob that is not finite.
        length = next((index + 1 for index, logp in enumerate(logps) if not math.isfinite(logp)), len(ids))
        return Completion(
            ids[:length],
            finished=has_end_token and length == len(ids),
            sampling_logps=logps[:length],
            untempered=self.logprobs_mode == RAW_LOGPROBS,
        )
