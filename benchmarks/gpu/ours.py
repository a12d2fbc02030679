"""Timing a job in policy-zoo, against the card's limits."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any
from unittest import mock

from algos import Callback
from benchmarks.gpu.card import Card
from benchmarks.gpu.limits import Decoding
from benchmarks.gpu.steps import describe_steps
from benchmarks.speed.matrices import matrix_work
from benchmarks.speed.process import peak_memory
from benchmarks.speed.trainers import run_ours
from benchmarks.speed.workloads import Job, Row


class _Finished(Exception):
    """Leaves the run after its last step, as writing the model out would take longer than the steps."""

    saves = False  # nor is a checkpoint written


class Recorder(Callback):
    """Runs a job, and keeps its steps' metrics and its peak memory."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.steps: list[Row] = []
        self.peak_gb = 0.0

    def run(self, folder: str, rollout: str = "torch") -> None:
        import torch

        plain_reset = torch.cuda.reset_peak_memory_stats

        def reset(*args: Any, **kwargs: Any) -> None:
            """A reset for one step's peak would hide an earlier peak, such as that of loading."""
            self._note_peak()
            plain_reset(*args, **kwargs)

        settings = self.job.settings | {"rollout": rollout, "save_steps": 0, "write_report": False}
        with mock.patch.object(torch.cuda, "reset_peak_memory_stats", reset), suppress(_Finished):
            run_ours(replace(self.job, settings=settings), folder, [self])

    def on_step(self, metrics: Row) -> None:
        self.steps.append(metrics)
        self._note_peak()
        if len(self.steps) == self.job.steps:
            raise _Finished

    def _note_peak(self) -> None:
        self.peak_gb = max(self.peak_gb, peak_memory(self.job.device))


def measure_ours(job: Job, card: Card, folder: str) -> Row:
    """The job's figures. `folder` takes the run's logs."""
    from benchmarks.gpu.metered import MeteredRollout

    recorder = Recorder(job)
    recorder.run(folder, rollout=f"{MeteredRollout.__module__}:{MeteredRollout.__name__}")
    figures = {"peak_gb": recorder.peak_gb, "matmul_share": _update_rate(job, recorder.steps) / card.matmul_flops}
    if job.algorithm == "grpo":
        figures |= _describe_decoding(job, MeteredRollout.decodings[1:], card)
    return figures | describe_steps(recorder.steps[1:])


def _update_rate(job: Job, steps: list[Row]) -> float:
    """FLOP/s in the policy's forward and backward passes, without the reference and the optimizer."""
    tokens = [after - before for before, after in pairwise([0, *(step["num_tokens"] for step in steps)])]
    passes = 2 if "lora_r" in job.settings else 3  # frozen weights take no gradient
    work = matrix_work(job, tokens, passes)
    return sum(work[1:]) / sum(step["forward_backward_time"] for step in steps[1:])


def _describe_decoding(job: Job, decodings: list[Decoding], card: Card) -> Row:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(job.model)
    steps = sum(decoding.steps for decoding in decodings)
    seconds = sum(decoding.seconds for decoding in decodings)
    least_seconds = sum(decoding.bytes_read(config) for decoding in decodings) / card.bandwidth
    return {
        "decode_steps": steps / len(decodings),
        "decode_step_ms": 1000 * seconds / steps,
        "decode_over_bound": seconds / least_seconds,
    }
