"""Finding TRL's fastest settings for a job."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from benchmarks.speed.process import Failed, measure
from benchmarks.speed.workloads import Job, Peer


def tune(job: Job, microbatches: Sequence[int], vllm_python: str) -> Peer:
    """Sampling and the update are timed apart, so one step tries a choice for each."""
    samplers = ["generate"] if job.algorithm == "dpo" else ["generate", "continuous", "vllm"]
    waiting = [Peer(size, sampler or "generate") for size, sampler in zip_longest(microbatches, samplers)]
    sampling, updating = {}, {}
    rows = job.rows[-job.prompts :] if job.turn_tokens else job.rows[: job.prompts]  # episodes have a short warm-up
    while waiting:
        peer = waiting.pop(0)
        try:
            run = measure(replace(job, steps=1, rows=rows, held_out=None), peer, vllm_python)
        except Failed as error:
            print(f"  TRL, {peer}, is left out. {error}", flush=True)
            waiting += [Peer(peer.microbatch)] * (peer.sampler != "generate")
            continue
        [step] = run.steps
        sampling[peer.sampler] = sampled = step["sampling_time"]
        updating[peer.microbatch] = updated = step["step_time"] - sampled
        print(f"  TRL, {peer}: sampling {sampled:.1f} s, the rest {updated:.1f} s, {run.peak:.1f} GB", flush=True)
    if not updating:
        raise Failed("TRL ran with none of its settings.")
    # Of sizes that are as fast within the noise, the smallest takes the least memory.
    size = min(size for size, seconds in updating.items() if seconds <= 1.05 * min(updating.values()))
    return Peer(size, min(sampling, key=sampling.__getitem__))


def tune_supervised(job: Job, microbatches: Sequence[int]) -> list[Peer]:
    """TRL's fastest settings for SFT without packing, and with it. Each is timed for one step, after a warm-up."""
    unpacked = [Peer(size) for size in microbatches]
    packed = [Peer(1, pack_length=1024), Peer(1, pack_length=2048), Peer(2, padding_free=True)]
    if job.device != "cpu":
        packed.append(Peer(job.prompts, padding_free=True))

    def seconds(peer: Peer) -> float:
        run = measure(replace(job, steps=2), peer)
        print(f"  TRL, {peer}: {run.steps[1]['step_time']:.1f} s, {run.peak:.1f} GB", flush=True)
        return run.steps[1]["step_time"]

    return [min(unpacked, key=seconds), min(packed, key=seconds)]
