"""What a colocated vLLM engine is started with."""

from __future__ import annotations

import difflib
import hashlib
import inspect
import logging
import secrets
from dataclasses import fields
from pathlib import Path
from typing import Any

from rollout.base import Setup
from sharding import UserError
from sharding.models.stream import streamed_config

log = logging.getLogger("policy_zoo")

CPU_CACHE_BYTES = 512 << 20
# The arguments that the run depends on, each with the way to go instead.
_RESERVED = {
    "model": "The engine runs the policy: use --model.",
    "load_format": "The engine gets its weights from the policy.",
    "logprobs_mode": "It follows from the sampling flags.",
    "generation_config": "Use --temperature and the other sampling flags.",
    "distributed_executor_backend": "The engine runs in the training ranks.",
    "tensor_parallel_size": "Use --vllm_tensor_parallel_size.",
    "pipeline_parallel_size": "Use --vllm_tensor_parallel_size, or --rollout vllm-server.",
    "data_parallel_size": "Each rank has an engine already.",
    "enable_sleep_mode": "Use --vllm_enable_sleep_mode.",
}


def context_length(setup: Setup) -> int:
    given = setup.options.vllm_engine_kwargs or {}
    return given.get("max_model_len") or setup.options.vllm_max_model_length or setup.longest


def check_arguments(setup: Setup) -> None:
    """Refuse what the engine could not start with, before any weights are loaded."""
    given = setup.options.vllm_engine_kwargs or {}
    for name in given:
        if name in _RESERVED:
            raise UserError(f"--vllm_engine_kwargs cannot set {name}. {_RESERVED[name]}")
        if name not in (known := _known_arguments()):
            nearest = difflib.get_close_matches(str(name), known, n=1)
            advice = f"Did you mean {nearest[0]}?" if nearest else "It takes the arguments of vllm.LLM."
            raise UserError(f"--vllm_engine_kwargs has {name!r}, which vLLM does not know. {advice}")
    context = context_length(setup)
    if not isinstance(context, int):
        raise UserError(f"--vllm_engine_kwargs has max_model_len {context!r}. Give a number of tokens.")
    if context <= setup.longest_prompt:
        raise UserError(
            f"vLLM's context of {context} tokens leaves no room after the longest prompt, which has "
            f"{setup.longest_prompt}. Set --vllm_max_model_length {setup.longest}, or lower --max_prompt_length."
        )
    if context < setup.longest:
        log.warning(
            "vLLM's context of %d tokens ends some samples before --max_completion_length. All fit in %d.",
            context,
            setup.longest,
        )


def _known_arguments() -> set[str]:
    from vllm import LLM, EngineArgs

    own = inspect.signature(LLM.__init__).parameters.keys() - {"self", "kwargs"}
    return own | {field.name for field in fields(EngineArgs)}


def engine_arguments(setup: Setup, logprobs_mode: str, sleeps: bool) -> dict[str, Any]:
    """For `vllm.LLM`. The user's come last, and win."""
    options = setup.options
    ranks = setup.sharder.ranks
    arguments = {
        "model": str(config_folder(setup.sharder.policy.lm)),
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "language_model_only": True,
        "generation_config": "vllm",
        "logprobs_mode": logprobs_mode,
        "dtype": "bfloat16" if setup.sharder.policy.bf16 else "float32",
        "max_model_len": context_length(setup),
        "max_num_seqs": options.max_sequences_in_flight * options.vllm_tensor_parallel_size,
        "distributed_executor_backend": "external_launcher" if ranks.size > 1 else "uni",
        "distributed_timeout_seconds": setup.sharder.options.ddp_timeout,
        "tensor_parallel_size": options.vllm_tensor_parallel_size,
        "gpu_memory_utilization": options.vllm_gpu_memory_utilization,
        "enable_sleep_mode": sleeps,
    }
    if ranks.device.type == "cpu":  # where a seeded request ends the engine if its prefill is cut in two
        arguments |= {"enforce_eager": True, "kv_cache_memory_bytes": CPU_CACHE_BYTES, "enable_chunked_prefill": False}
    return arguments | (options.vllm_engine_kwargs or {})


def config_folder(lm: Any) -> Path:
    """A folder with the model's config. Its path is in the key of vLLM's compile cache, so one config has one path."""
    from vllm import envs

    config = streamed_config(lm)
    vars(config).pop("quantization_config", None)  # the stream is never quantized
    text = config.to_json_string()
    folder = Path(envs.VLLM_CACHE_ROOT, "policy_zoo", hashlib.sha256(text.encode()).hexdigest()[:16])
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"{secrets.token_hex(8)}.part"  # other ranks and runs may be reading the file
    partial.write_text(text, encoding="utf-8")
    partial.replace(folder / "config.json")
    return folder
