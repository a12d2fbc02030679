"""`--rollout vllm`: a vLLM engine in each training process."""

from __future__ import annotations

import gc
import logging
import os
import random
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from accelerate.utils import patch_environment

from rollout.engines.sample_requests import SampleBatch, SampleRequest, in_order_of_requests
from rollout.engines.vllm.engine_arguments import check_arguments, context_length, engine_arguments
from rollout.engines.vllm.engine_stepper import EngineStepper
from rollout.engines.vllm.sampling_params import (
    RAW_LOGPROBS,
    VllmInput,
    best_logprobs_mode,
    check_sampling,
    completion_of,
    sampling_parameters,
)
from rollout.engines.vllm.turn_feed import TurnFeed
from rollout.groups import Completion
from rollout.interface import OnGroup, Request, Rollout, Sampling, Setup
from rollout.options import RolloutOptions
from rollout.turns import POLL_SECONDS, SHORT_POLL_SECONDS, TurnQueue
from sharding import RunError, UserError, first_line

log = logging.getLogger("policy_zoo")

CHECKED_VERSIONS = ("0.32.0", "0.35.0")


@contextmanager
def _preserve_process_state() -> Iterator[None]:
    """Undo what vLLM does to the process when it starts.

    It reseeds every random generator, and sets torch's number of threads and LOCAL_WORLD_SIZE. On a CPU it also
    replaces `torch.set_num_threads`.
    """
    threads = torch.get_num_threads()
    python_rng_state = random.getstate()
    numpy_rng_state = np.random.get_state()
    set_num_threads = torch.set_num_threads
    devices = [torch.cuda.current_device()] if torch.cuda.is_available() else []
    local_world_size = os.environ.get("LOCAL_WORLD_SIZE", 1)
    try:
        with torch.random.fork_rng(devices), patch_environment(LOCAL_WORLD_SIZE=local_world_size):
            yield
    finally:
        random.setstate(python_rng_state)
        np.random.set_state(numpy_rng_state)
        torch.set_num_threads = set_num_threads
        torch.set_num_threads(threads)


def _set_environment() -> None:
    """Configure vLLM. This has to happen before it is imported."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that tensors reach the engine without being serialized
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")  # the level at which it names weights that a sync left out
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    warnings.filterwarnings("ignore", r"`torch\.distributed\.reduce_op`", FutureWarning)  # vLLM itself causes it


def _startup_error(error: ValueError) -> UserError:
    """Our error for vLLM's refusal of its arguments."""
    # pydantic's ValidationError has `errors`, and its first line does not give the cause.
    cause = "; ".join(item["msg"] for item in error.errors()) if hasattr(error, "errors") else first_line(error)
    return UserError(
        f"vLLM cannot start: {cause[:500]}\n"
        "Check --vllm_gpu_memory_utilization, --vllm_max_model_length and --vllm_engine_kwargs, "
        "or use --rollout torch."
    )


class _RankUpdate(NamedTuple):
    """What a rank tells the others that share its engine, before each step on episodes."""

    rank: int
    new_turns: dict[int, VllmInput]  # by episode
    is_done: bool
    is_stopping: bool


class ColocatedVllmRollout(Rollout):
    """A vLLM engine in each training process, on that rank's device.

    The engine reads no checkpoint. It starts with dummy weights, and gets all of the policy's in each `sync`.

    Attributes:
        llm: The `vllm.LLM`.
        logprobs_mode: Which log-probs the engine returns.
        sleeps: Whether the engine frees its memory during the update.
        asleep: Whether it has done so, and has not been woken by a `sync` yet.
    """

    @classmethod
    def check(cls, setup: Setup) -> None:
        if find_spec("vllm") is None:
            raise UserError(
                "--rollout vllm needs vLLM. Install the extra, pip install '.[vllm]', or use --rollout torch."
            )
        installed = version("vllm")
        if installed.partition("+")[0] not in CHECKED_VERSIONS:
            log.warning("vLLM %s is untested here. %s were checked.", installed, " and ".join(CHECKED_VERSIONS))
        tensor_parallel_size = setup.options.vllm_tensor_parallel_size
        world_size = setup.sharder.ranks.size
        if world_size % tensor_parallel_size:
            raise UserError(
                f"--vllm_tensor_parallel_size {tensor_parallel_size} does not divide the {world_size} rank(s). "
                "Give one that does."
            )
        check_sampling(setup.sampling, best_logprobs_mode(setup.sampling))
        _set_environment()
        check_arguments(setup)

    @classmethod
    def reserved_gpu_share(cls, options: RolloutOptions) -> float:
        return 0.0 if options.vllm_enable_sleep_mode else options.vllm_gpu_memory_utilization

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.ranks = setup.sharder.ranks
        self.logprobs_mode = best_logprobs_mode(setup.sampling)
        self.asleep = False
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

        self.ranks.join()  # otherwise vLLM would create the default process group, and destroy it when it ends
        torch.cuda.empty_cache()
        try:
            with _preserve_process_state():
                self.llm = LLM(**engine_arguments(setup, self.logprobs_mode, self.sleeps))
        except ValueError as error:
            raise _startup_error(error) from error
        self.llm.llm_engine.engine_core._finalizer.detach()  # it would also destroy the default process group
        log.info("Rollout: vLLM %s in each rank, in %s.", version("vllm"), self.llm.model_config.dtype)

    def sync(self) -> None:
        if self.asleep:
            torch.cuda.empty_cache()
            self.llm.wake_up(["weights"])
        # Vectors come in float32, as the engine keeps some so. It would warn of each that it had to round itself.
        [dtypes] = self.llm.apply_model(lambda model: {name: weight.dtype for name, weight in model.named_parameters()})
        weights = (
            (name, tensor.bfloat16() if dtypes.get(name) == torch.bfloat16 else tensor)
            for name, tensor in self.setup.sharder.stream_as(self.llm.model_config.dtype)
        )
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        for _ in weights:  # gathering a weight needs every rank, so read them all even if vLLM has stopped early
            pass
        if self.asleep:  # the KV cache comes back last, because gathering the weights needed its memory
            torch.cuda.empty_cache()
            self.llm.wake_up(["kv_cache"])
            self.asleep = False
        if not self.llm.reset_prefix_cache():
            raise RunError("vLLM could not clear its prefix cache, which holds the old weights' keys. See its log.")

    def sleep(self) -> bool:
        if self.sleeps and not self.asleep:
            self.llm.sleep(level=2)  # this level drops the weights too, which the update is about to change anyway
            self.asleep = True
        return self.asleep

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        return in_order_of_requests(self._sample_groups, requests, sampling)

    def generate_groups(self, requests: Sequence[Request], sampling: Sampling, on_group: OnGroup) -> None:
        self._sample_groups(requests, sampling, on_group)

    def _sample_groups(self, requests: Sequence[Request], sampling: Sampling, on_group: OnGroup) -> None:
        tensor_parallel_size = self.setup.options.vllm_tensor_parallel_size
        if tensor_parallel_size == 1:
            self._run_engine(requests, sampling, on_group)
            return

        # The ranks that share an engine all have to give it the same requests. Each then keeps its own results.
        engine_index, rank_in_engine = divmod(self.ranks.rank, tensor_parallel_size)
        first_rank = engine_index * tensor_parallel_size
        requests_by_rank = self.ranks.gather(requests)[first_rank : first_rank + tensor_parallel_size]
        start = sum(map(len, requests_by_rank[:rank_in_engine]))

        def keep_own(index: int, completions: list[Completion]) -> None:
            if start <= index < start + len(requests):
                on_group(index - start, completions)

        self._run_engine(list(chain.from_iterable(requests_by_rank)), sampling, keep_own)

    def _run_engine(self, requests: Sequence[Request], sampling: Sampling, on_group: OnGroup) -> None:
        context = context_length(self.setup)
        limited_requests = []
        for request in requests:
            max_tokens = min(request.max_tokens, context - len(request.prompt_ids))
            limited_requests.append(replace(request, max_tokens=max_tokens))

        batch = SampleBatch(limited_requests, self._request_template(sampling), on_group)
        stepper: EngineStepper[int] = EngineStepper(self.llm, self.setup.stop_strings)
        stepper.add({key: (sample.prompt_ids, sampling_parameters(sample)) for key, sample in enumerate(batch.samples)})

        # Ranks that share an engine would not see a signal at the same step.
        samples_alone = self.setup.options.vllm_tensor_parallel_size == 1
        with closing(stepper):
            while stepper.is_busy and not (samples_alone and self.ranks.signals.received):
                for key, output in stepper.step().items():
                    batch.submit(key, completion_of(batch.samples[key], output))

    def _request_template(self, sampling: Sampling) -> SampleRequest:
        check_sampling(sampling, self.logprobs_mode)
        return SampleRequest.template(self.setup, sampling, untempered=self.logprobs_mode == RAW_LOGPROBS)

    def generate_turns(self, turns: TurnQueue, sampling: Sampling) -> None:
        self._require_room_for_episodes()
        options = self.setup.options
        wait = POLL_SECONDS if options.vllm_tensor_parallel_size == 1 else SHORT_POLL_SECONDS
        feed = TurnFeed(turns, self._request_template(sampling), options.max_sequences_in_flight)
        stepper: EngineStepper[tuple[int, int]] = EngineStepper(self.llm, self.setup.stop_strings)
        while True:
            new_turns = feed.take(0 if stepper.is_busy else wait)
            own_update = _RankUpdate(self.ranks.rank, new_turns, turns.is_done, bool(self.ranks.signals.received))
            updates = self._gather_in_engine(own_update)
            if all(update.is_done for update in updates) or any(update.is_stopping for update in updates):
                stepper.close()
                return
            for update in updates:
                stepper.add({(update.rank, episode): turn for episode, turn in update.new_turns.items()})
            if not stepper.is_busy:
                continue
            for (rank, episode), output in stepper.step().items():
                if rank == self.ranks.rank:
                    feed.submit(episode, output)

    def _require_room_for_episodes(self) -> None:
        context = context_length(self.setup)
        if context < self.setup.longest:
            error = UserError(
                f"vLLM's context of {context} tokens cannot hold an episode, which has up to {self.setup.longest}. "
                f"Set --vllm_max_model_length {self.setup.longest}, or lower --max_prompt_length or "
                "--max_completion_length."
            )
            raise self.ranks.shared(error)

    def _gather_in_engine(self, update: _RankUpdate) -> list[_RankUpdate]:
        """The updates of the ranks that share this engine. Those of other engines are not waited for."""
        from vllm.distributed import get_tp_group

        if self.setup.options.vllm_tensor_parallel_size == 1:
            return [update]
        return self.ranks.gather_within(get_tp_group().cpu_group, update)

    def close(self) -> None:
        from vllm.distributed import destroy_model_parallel

        self.llm.llm_engine.model_executor.shutdown()
        del self.llm
        destroy_model_parallel()
        gc.collect()
