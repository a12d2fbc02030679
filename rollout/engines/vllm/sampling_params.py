"""Translating our requests into vLLM's sampling parameters, and vLLM's outputs into Completions."""

from __future__ import annotations

from typing import Any

from rollout.engines.sample_requests import SampleRequest
from rollout.groups import Completion
from rollout.interface import Sampling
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
