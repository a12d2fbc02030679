"""Timing a job in TRL."""

from __future__ import annotations

import os
import re
from dataclasses import asdict

from benchmarks.gpu.steps import describe_steps
from benchmarks.speed.process import peak_memory
from benchmarks.speed.trainers import run_trl
from benchmarks.speed.workloads import Job, Peer, Row

# cuBLAS, cuDNN and Triton allocate outside torch's allocator, and raise a plain RuntimeError.
OUT_OF_MEMORY = re.compile(r"out of memory|ALLOC(ATION)?_FAILED")


def measure_trl(job: Job, peer: Peer, folder: str) -> Row | None:
    """The job's figures, or None if the update runs out of memory. `folder` is the trainer's `output_dir`."""
    # The cache of `generate` grows with each token, which fragments the default allocator. torch reads this on import.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    from benchmarks.gpu.trl_grpo import QuickWarmUp

    try:
        steps = run_trl(job, folder, peer, QuickWarmUp)
    except RuntimeError as error:
        if not OUT_OF_MEMORY.search(str(error)):
            raise
        print(f"With {peer}: {error}")
        return None
    return {"peer": asdict(peer), "peak_gb": peak_memory(job.device)} | describe_steps(steps[1:])
