"""A batch as one request for each completion, which is how vLLM and SGLang take it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from rollout.groups import Completion
from rollout.interface import OnGroup, Request, Sampling, Setup
from rollout.text.stop_strings import StopStrings


@dataclass(frozen=True, kw_only=True)
class SampleRequest:
    """One completion to sample, or one turn of an episode.

    Attributes:
        prompt_ids: All of the tokens that it continues.
        seed: Its random seed. None asks for the greedy completion.
        max_tokens: The most tokens in it, including its end token.
        sampling: The sampling settings.
        end_tokens: The only tokens that end it.
        stop_strings: Texts at which the engine may end it.
        adapter: The name of the loaded LoRA adapter to sample with, if any.
        untempered: Whether the engine's log-probs are at temperature 1.
    """

    prompt_ids: list[int]
    seed: int | None
    max_tokens: int
    sampling: Sampling
    end_tokens: Collection[int]
    stop_strings: StopStrings | None = None
    adapter: str | None = None
    untempered: bool = False

    @classmethod
    def template(cls, setup: Setup, sampling: Sampling, untempered: bool, adapter: str | None = None) -> SampleRequest:
        """What a batch's requests have in common. Each replaces its prompt, its seed and its length limit."""
        return cls(
            prompt_ids=[],
            seed=None,
            max_tokens=0,
            sampling=sampling,
            end_tokens=setup.end_tokens,
            stop_strings=setup.stop_strings,
            adapter=adapter,
            untempered=untempered,
        )

    def completion(self, ids: list[int], logps: list[float]) -> Completion | None:
        """The Completion with these tokens and log-probs, or None if the engine had no reason to end it there."""
        has_end_token = bool(ids) and ids[-1] in self.end_tokens
        if len(ids) != len(logps) or not (has_end_token or len(ids) == self.max_tokens or self._is_stopped(ids)):
            return None
        # As `Rollout.generate` requires, a completion ends at its first log-prob that is not finite.
        length = next((index + 1 for index, logp in enumerate(logps) if not math.isfinite(logp)), len(ids))
        finished = has_end_token and length == len(ids)
        return Completion(ids[:length], finished=finished, sampling_logps=logps[:length], untempered=self.untempered)

    def _is_stopped(self, ids: list[int]) -> bool:
        return self.stop_strings is not None and self.stop_strings.length(ids) is not None


class SampleBatch:
    """Takes groups apart into single samples, and hands each group over when its last completion is there.

    Args:
        requests: The groups.
        template: What all of their samples' requests have in common.
        on_group: It gets a request's index, and its completions in the order of its seeds.

    Attributes:
        samples: A request for each completion. Its index here is its key.
        group_of: For each key, the index of its group.
    """

    def __init__(self, requests: Sequence[Request], template: SampleRequest, on_group: OnGroup) -> None:
        self.samples: list[SampleRequest] = []
        self.group_of: list[int] = []
        self._requests = requests
        self._on_group = on_group
        self._arrived: dict[int, dict[int, Completion]] = {}  # by group, and then by key
        for index, request in enumerate(requests):
            of_group = replace(template, prompt_ids=request.prompt_ids, max_tokens=request.max_tokens)
            self.samples += [replace(of_group, seed=seed) for seed in request.seeds]
            self.group_of += [index] * len(request.seeds)
            if not request.seeds:
                on_group(index, [])

    def submit(self, key: int, completion: Completion) -> None:
        """Take the `completion` of the sample with this `key`."""
        index = self.group_of[key]
        arrived = self._arrived.setdefault(index, {})
        arrived[key] = completion
        if len(arrived) == len(self._requests[index].seeds):
            del self._arrived[index]
            self._on_group(index, [arrived[key] for key in sorted(arrived)])


def in_order_of_requests(
    sample_groups: Callable[[Sequence[Request], Sampling, OnGroup], None],
    requests: Sequence[Request],
    sampling: Sampling,
) -> list[list[Completion]]:
    """What `Rollout.generate` returns, from a function like `generate_groups`. After a signal it may be empty."""
    groups: dict[int, list[Completion]] = {}
    sample_groups(requests, sampling, groups.__setitem__)
    return [groups[index] for index in range(len(requests))] if len(groups) == len(requests) else []
