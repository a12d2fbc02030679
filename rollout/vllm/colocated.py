"""A vLLM engine in each training process."""

from __future__ import annotations

import gc
import logging
import os
import random
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from itertools import chain

import numpy as np
import torch
from accelerate.utils import patch_environment

from rollout.base import Request, Rollout, Sampling, Setup
from rollout.groups import Completion
from rollout.vllm.arguments import check_arguments, context_length, engine_arguments
from rollout.vllm.requests import Batch, best_mode, check_sampling
from sharding import RunError, UserError
from sharding.errors import first_line

log = logging.getLogger("policy_zoo")

CHECKED_VERSIONS = ("0.32.0", "0.35.0")


@contextmanager
def _process_kept() -> Iterator[None]:
    """On its way up, vLLM reseeds every generator and sets torch's threads. On a CPU it also replaces that setter."""
    threads = torch.get_num_threads()
    python, numpy, set_num_threads = random.getstate(), np.random.get_state(), torch.set_num_threads
    devices = [torch.cuda.current_device()] if torch.cuda.is_available() else []
    try:
        with torch.random.fork_rng(devices), patch_environment(LOCAL_WORLD_SIZE=os.environ.get("LOCAL_WORLD_SIZE", 1)):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_num_threads = set_num_threads
        torch.set_num_threads(threads)


def _set_environment() -> None:
    """Before vLLM is imported."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that tensors reach the engine as they are
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")  # at which it names the weights that a sync left out
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    warnings.filterwarnings("ignore", r"`torch\.distributed\.reduce_op`", FutureWarning)  # vLLM's own use


class Colocated(Rollout):
    """The engine reads no checkpoint: it starts empty, and all of its weights come from the Sharder's stream."""

    @classmethod
    def check(cls, setup: Setup) -> None:
        if find_spec("vllm") is None:
            raise UserError(
                "--rollout vllm needs vLLM. Install the extra, pip install '.[vllm]', or use --rollout torch."
            )
        if version("vllm").partition("+")[0] not in CHECKED_VERSIONS:
            log.warning("vLLM %s is untested here. %s were checked.", version("vllm"), " and ".join(CHECKED_VERSIONS))
        size, ranks = setup.options.vllm_tensor_parallel_size, setup.sharder.ranks.size
        if ranks % size:
            raise UserError(
                f"--vllm_tensor_parallel_size {size} does not divide the {ranks} rank(s). Give one that does."
            )
        check_sampling(setup.sampling, best_mode(setup.sampling))
        _set_environment()
        check_arguments(setup)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.ranks, self.mode, self.asleep = setup.sharder.ranks, best_mode(setup.sampling), False
        _set_environment()
        from vllm import LLM
        from vllm.platforms import current_platform

        if current_platform.device_type != self.ranks.device.type:
            raise UserError(
                f"This vLLM is built for {current_platform.device_type or 'another device'}, and the run is on "
                f"{self.ranks.device.type}. Use --rollout torch, or vllm-server."
            )
        self.sleeps = setup.options.vllm_enable_sleep_mode and current_platform.is_sleep_mode_available()
        if setup.options.vllm_enable_sleep_mode and not self.sleeps:
            log.warning("--vllm_enable_sleep_mode has no effect, as vLLM cannot sleep on a %s.", self.ranks.device.type)
        self.ranks.join()  # or vLLM would make the default process group, and take it away when it ends
        torch.cuda.empty_cache()
        try:
            with _process_kept():
                self.llm = LLM(**engine_arguments(setup, self.mode, self.sleeps))
        except ValueError as error:
            cause = "; ".join(item["msg"] for item in error.errors()) if hasattr(error, "errors") else first_line(error)
            raise UserError(
                f"vLLM cannot start: {cause[:500]}\n"
                "Check --vllm_gpu_memory_utilization, --vllm_max_model_length and --vllm_engine_kwargs, "
                "or use --rollout torch."
            ) from error
        self.llm.llm_engine.engine_core._finalizer.detach()  # it would also destroy the default process group
        log.info("Rollout: vLLM %s in each rank, in %s.", version("vllm"), self.llm.model_config.dtype)

    def sync(self) -> None:
        if self.asleep:
            torch.cuda.empty_cache()
            self.llm.wake_up(["weights"])
        weights = self.setup.sharder.stream_as(self.llm.model_config.dtype)
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        for _ in weights:  # the other ranks need this one to the end, even if vLLM has no use for the rest
            pass
        if self.asleep:  # only now, as the gathered weights needed the room
            torch.cuda.empty_cache()
            self.llm.wake_up(["kv_cache"])
            self.asleep = False
        if not self.llm.reset_prefix_cache():
            raise RunError("vLLM could not clear its prefix cache, which holds the old weights' keys. See its log.")

    def sleep(self) -> bool:
        if self.sleeps and not self.asleep:
            self.llm.sleep(level=2)  # which drops the weights too: the next ones will be others
            self.asleep = True
        return self.asleep

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        from vllm import SamplingParams

        # The ranks that share an engine all have to give it the same requests.
        size = self.setup.options.vllm_tensor_parallel_size
        engine, place = divmod(self.ranks.rank, size)
        shares = self.ranks.gather(requests)[engine * size :][:size] if size > 1 else [requests]
        context = context_length(self.setup)
        fitting = [
            replace(request, max_tokens=min(request.max_tokens, context - len(request.prompt_ids)))
            for request in chain.from_iterable(shares)
        ]
        batch = Batch(fitting, sampling, self.setup.end_tokens, self.mode)
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in batch.jobs]
        parameters = [SamplingParams(**values, detokenize=False) for _, values in batch.jobs]
        outputs = [job.outputs[0] for job in self.llm.generate(prompts, parameters, use_tqdm=False)] if prompts else []
        results = batch.results(
            (list(x.token_ids), [step[token].logprob for token, step in zip(x.token_ids, x.logprobs, strict=True)])
            for x in outputs
        )
        return results[sum(map(len, shares[:place])) :][: len(requests)]

    def close(self) -> None:
        from vllm.distributed import destroy_model_parallel

        self.llm.llm_engine.model_executor.shutdown()
        del self.llm
        destroy_model_parallel()
        gc.collect()
