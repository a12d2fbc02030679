"""The built-in rollout, with a record of its decoding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from benchmarks.gpu.limits import Decoding
from benchmarks.speed.trainers import now
from rollout.engines.torch.torch_rollout import TorchRollout
from rollout.groups import Completion
from rollout.interface import Request, Sampling


class MeteredRollout(TorchRollout):
    """Every call has the same prompts, so their prefill is timed once, in the warm-up step."""

    decodings: ClassVar[list[Decoding]] = []  # one for each call. The run makes the instance, and does not hand it out
    _prefill_seconds: float | None = None

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        if self._prefill_seconds is None:
            self._time_prefill(requests, sampling)  # compiles
            self._prefill_seconds = self._time_prefill(requests, sampling)
        steps_before = self.decode_steps
        started = now()
        results = super().generate(requests, sampling)
        seconds = now() - started - self._prefill_seconds
        groups = [
            (len(request.prompt_ids), [len(sample.ids) for sample in samples])
            for request, samples in zip(requests, results, strict=True)
        ]
        self.decodings.append(Decoding(seconds, self.decode_steps - steps_before, groups))
        return results

    def _time_prefill(self, requests: Sequence[Request], sampling: Sampling) -> float:
        first_tokens = [replace(request, max_tokens=1) for request in requests]
        started = now()
        super().generate(first_tokens, sampling)
        return now() - started
