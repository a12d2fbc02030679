"""Timing a job in policy-zoo, against the card's limits."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from algos import Callback
from benchmarks.gpu.card import Card
from benchmarks.gpu.limits import Decoding
from benchmarks.gpu.steps import describe_steps
from benchmarks.speed.matrices import matrix_work
from benchmarks.speed.trainers import run_ours
from benchmarks.speed.workloads import Job, Row


class _Finished(Exception):
    """Leaves the run after its last step, as writing the model out would take longer than the steps."""

    saves = False  # nor is a checkpoint written


class Recorder(Callback):
    """Runs a job, and keeps its steps' metrics."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.steps: list[Row] = []

    def run(self, folder: str, rollout: str = "torch") -> None:
        settings = self.job.settings | {"rollout": rollout, "save_steps": 0, "write_report": False}
        with suppress(_Finished):
            run_ours(replace(self.job, settings=settings), folder, [self])

    def on_step(self, metrics: Row) -> None:
        self.steps.append(metrics)
        if len(self.steps) == self.job.steps:
            raise _Finished


def measure_ours(job: Job, card: Card, folder: str) -> Row:
    """The job's figures. `folder` takes the run's logs."""
    from benchmarks.gpu.metered import MeteredRollout

    recorder = Recorder(job)
    recorder.run(folder, rollout=f"{MeteredRollout.__module__}:{MeteredRollout.__name__}")
    figures = {
        "peak_gb": recorder.steps[-1]["perf/peak_memory_gb"],  # since the process began, so with loading
        "matmul_share": _update_rate(job, recorder.steps) / card.matmul_flops,
    }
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
