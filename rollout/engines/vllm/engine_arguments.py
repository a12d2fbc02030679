"""The arguments with which a colocated vLLM engine is started, and the checks of the user's."""

from __future__ import annotations

import difflib
import hashlib
import inspect
import logging
import tempfile
from dataclasses import fields
from pathlib import Path
from typing import Any

from rollout.interface import Setup
from sharding import UserError
from sharding.models.model_files import has_remote_code, save_config
from sharding.state.weight_stream import streamed_config

log = logging.getLogger("policy_zoo")

CPU_KV_CACHE_BYTES = 512 << 20
# The arguments that --vllm_engine_kwargs may not set because the run depends on them, each with advice for the user.
_RESERVED_ARGUMENTS = {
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
    """The engine's `max_model_len`: what the user has set, or else the length of the run's longest sequence."""
    user_arguments = setup.options.vllm_engine_kwargs or {}
    return user_arguments.get("max_model_len") or setup.options.vllm_max_model_length or setup.longest


def check_arguments(setup: Setup) -> None:
    """Raise UserError for arguments that the engine could not start with. This needs no weights."""
    for name in setup.options.vllm_engine_kwargs or {}:
        _check_argument_name(name)
    _check_context_length(setup)


def _check_argument_name(name: str) -> None:
    if name in _RESERVED_ARGUMENTS:
        raise UserError(f"--vllm_engine_kwargs cannot set {name}. {_RESERVED_ARGUMENTS[name]}")
    known = _known_arguments()
    if name not in known:
        nearest = difflib.get_close_matches(str(name), known, n=1)
        advice = f"Did you mean {nearest[0]}?" if nearest else "It takes the arguments of vllm.LLM."
        raise UserError(f"--vllm_engine_kwargs has {name!r}, which vLLM does not know. {advice}")


def _known_arguments() -> set[str]:
    """The names that `vllm.LLM` takes: its own parameters, and those that it passes on to EngineArgs."""
    from vllm import LLM, EngineArgs

    llm_parameters = inspect.signature(LLM.__init__).parameters.keys() - {"self", "kwargs"}
    return llm_parameters | {field.name for field in fields(EngineArgs)}


def _check_context_length(setup: Setup) -> None:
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


def engine_arguments(setup: Setup, logprobs_mode: str, enable_sleep_mode: bool) -> dict[str, Any]:
    """The keyword arguments for `vllm.LLM`. The user's `--vllm_engine_kwargs` override ours."""
    options = setup.options
    ranks = setup.sharder.ranks
    arguments = {
        "model": str(_write_config_folder(setup.sharder.policy.lm)),
        "trust_remote_code": has_remote_code(setup.sharder.policy.lm),  # the very code that the policy runs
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
        "enable_sleep_mode": enable_sleep_mode,
    }
    if ranks.device.type == "cpu":
        arguments |= {
            "enforce_eager": True,
            "kv_cache_memory_bytes": CPU_KV_CACHE_BYTES,
            "enable_chunked_prefill": False,  # the CPU engine crashes if it splits a seeded request's prefill
        }
    return arguments | (options.vllm_engine_kwargs or {})


def _write_config_folder(lm: Any) -> Path:
    """Write the model's config, with any remote code, to a folder for vLLM to load, and return that folder.

    The folder's path is part of the key of vLLM's compile cache, so the same config always gets the same path.
    """
    from vllm import envs

    config = streamed_config(lm)
    vars(config).pop("quantization_config", None)  # the weights that vLLM gets are never quantized
    parent = Path(envs.VLLM_CACHE_ROOT, "policy_zoo")
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as staging:
        save_config(lm, config, Path(staging))
        files = sorted(Path(staging).iterdir())
        folder = parent / hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]
        folder.mkdir(exist_ok=True)
        for path in files:  # other ranks and runs may be reading them, so each is replaced atomically
            path.replace(folder / path.name)
    return folder
