"""Running a colocated vLLM engine one step at a time, so that requests can be added or ended in between."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Generic, TypeVar

from rollout.engines.vllm.sampling_params import VllmInput, VllmOutput
from rollout.text.stop_strings import StopStrings, StopWatcher

Key = TypeVar("Key", bound=Hashable)


class EngineStepper(Generic[Key]):
    """The loop of `LLM.generate`, taken apart. Ranks that share an engine have to make the same calls.

    Args:
        llm: The `vllm.LLM`.
        stop_strings: Texts that end a sample. The engine has no tokenizer, so they are looked for here.
    """

    def __init__(self, llm: Any, stop_strings: StopStrings | None) -> None:
        self._llm = llm
        self._engine = llm.llm_engine
        self._stop_strings = stop_strings
        self._running: dict[str, tuple[Key, StopWatcher | None]] = {}  # by vLLM's request id

    @property
    def is_busy(self) -> bool:
        """Whether the engine has a request that has not ended."""
        return self._engine.has_unfinished_requests()

    def add(self, inputs: dict[Key, VllmInput]) -> None:
        """Give the engine these requests. `step` returns each one's output under its key."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        if not inputs:
            return
        output_kind = RequestOutputKind.CUMULATIVE if self._stop_strings else RequestOutputKind.FINAL_ONLY
        prompts = self._llm.renderer.render_cmpl([{"prompt_token_ids": ids} for ids, _ in inputs.values()])
        for prompt, (key, (_, parameters)) in zip(prompts, inputs.items(), strict=True):
            request_id = str(next(self._llm.request_counter))
            sampling_params = SamplingParams(**parameters, detokenize=False, output_kind=output_kind)
            self._engine.add_request(request_id, prompt, sampling_params)
            self._running[request_id] = (key, self._stop_strings.watcher() if self._stop_strings else None)

    def step(self) -> dict[Key, VllmOutput]:
        """Run one step of the engine, and return the outputs of the requests that have ended in it."""
        ended = {}
        for output in self._engine.step():
            key, watcher = self._running[output.request_id]
            if not output.finished:
                if watcher is None or not _reaches_stop(output, watcher):
                    continue
                self._engine.abort_request([output.request_id])
            del self._running[output.request_id]
            ended[key] = _ids_and_logps(output)
        return ended

    def close(self) -> None:
        """Drop the requests that have not ended."""
        self._engine.abort_request(list(self._running))
        self._running.clear()


def _ids_and_logps(request_output: Any) -> VllmOutput:
    """The sampled tokens and their log-probs, from vLLM's RequestOutput."""
    sample = request_output.outputs[0]
    logps = [logprobs[token].logprob for token, logprobs in zip(sample.token_ids, sample.logprobs, strict=True)]
    return list(sample.token_ids), logps


def _reaches_stop(request_output: Any, watcher: StopWatcher) -> bool:
    """Whether the tokens that a RequestOutput has gained complete a stop string."""
    return any(map(watcher.sees_stop, request_output.outputs[0].token_ids[watcher.tokens_seen :]))
