"""Our sampling settings as SGLang's `/generate` takes them, and those that it would apply differently."""

from __future__ import annotations

from typing import Any

from rollout.engines.sample_requests import SampleRequest
from rollout.interface import Sampling
from sharding import UserError

MAX_STOP_STRINGS = 32  # that a server takes. Samples are cut at any others afterwards
_GREEDY_TEMPERATURE = 1e-6  # below it, SGLang takes the likeliest token

# A server's --preferred-sampling-params fill in whatever a request leaves out.
_NEUTRAL_PARAMETERS = {
    "n": 1,
    "min_new_tokens": 0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "ignore_eos": False,  # True would turn `stop_token_ids` off too
    **dict.fromkeys(["logit_bias", "beam_width", "stop_regex", "json_schema", "regex", "ebnf", "structural_tag"]),
}


def check_sglang_sampling(sampling: Sampling) -> None:
    """Raise UserError if SGLang would draw from another distribution than `sampling` describes."""
    if sampling.repetition_penalty != 1:
        raise UserError(
            "SGLang's repetition penalty leaves out the prompt's tokens, and changes the log-probs that it reports. "
            "Set --repetition_penalty to 1, or use --rollout vllm-server."
        )
    if sampling.top_p < 1 and (sampling.top_k > 1 or sampling.min_p > 0):
        raise UserError(
            "SGLang takes top-p of the whole distribution, and not of what top-k and min-p have left. "
            "Give --top_p without --top_k and --min_p, or use --rollout vllm-server."
        )


def is_greedy(request: SampleRequest) -> bool:
    """Whether SGLang takes the likeliest token.

    It then reports log-probs at temperature 1 or at the request's, depending on what else is in its batch. So such a
    request always goes with temperature 1.
    """
    sampling = request.sampling
    return request.seed is None or sampling.top_k == 1 or sampling.temperature < _GREEDY_TEMPERATURE


def generate_body(request: SampleRequest, sampled_ids: list[int], stop_strings: list[str]) -> dict[str, Any]:
    """The body that asks for the rest of a completion, which has `sampled_ids` so far.

    A seed is hashed with each token's position, so a completion in several parts is the one that it would be in one.
    """
    sampling = Sampling(top_k=1) if is_greedy(request) else request.sampling
    parameters = {
        "temperature": sampling.temperature,
        "top_k": sampling.top_k or -1,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "sampling_seed": request.seed,
        "max_new_tokens": request.max_tokens - len(sampled_ids),
        "stop_token_ids": sorted(request.end_tokens),
        "stop": stop_strings[:MAX_STOP_STRINGS],
    }
    return {
        "input_ids": request.prompt_ids + sampled_ids,
        "sampling_params": _NEUTRAL_PARAMETERS | parameters,
        "lora_path": request.adapter,  # which is its name
        "return_logprob": True,
        "logprob_start_len": -1,  # none for the prompt, which may then come from the prefix cache
    }
