"""Real ranks over gloo that stay up from test to test, as starting them is most of a small run's time."""

import multiprocessing
import os
import socket
import time
import traceback
from multiprocessing.connection import wait

import dill
import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "-1", "OMP_NUM_THREADS": "1"}
PATIENCE = 120  # seconds, after which a job is taken to hang

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["algos.setup.stages", "peft", "tests.tiny", "transformers.models.llama.modeling_llama"])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _serve(rank, size, store, pipe):
    os.environ.update(LOOPBACK, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(str(store), size), rank=rank, world_size=size)
    while True:
        job = dill.loads(pipe.recv_bytes())
        try:
            outcome = job()
        except Exception as error:
            error.add_note(f"In rank {rank}:\n{traceback.format_exc()}")
            outcome = error
        pipe.send_bytes(dill.dumps(outcome))


class Pool:
    def __init__(self, size, folders):
        self.size, self.folders, self.processes = size, folders, []

    def __call__(self, job):
        """Each rank's result. An error is raised here."""
        outcomes = self.outcomes(job)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                self.close()
                raise outcome
        return outcomes

    def outcomes(self, job):
        """Each rank's result or error, or a ChildProcessError with its exit status."""
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send_bytes(dill.dumps(job))
        outcomes, deadline = [], time.monotonic() + PATIENCE
        for pipe, process in zip(self.pipes, self.processes, strict=True):
            if not wait([pipe], max(0, deadline - time.monotonic())):
                self.close()
                raise TimeoutError(f"The ranks hang. So far: {outcomes}")
            try:
                outcomes.append(dill.loads(pipe.recv_bytes()))
            except EOFError:
                process.join()
                outcomes.append(ChildProcessError(process.exitcode))
        if not all(process.is_alive() for process in self.processes):
            self.close()
        return outcomes

    def close(self):
        while self.processes:
            process = self.processes.pop()
            process.kill()
            process.join()

    def _start(self):
        store, self.pipes = self.folders.mktemp("ranks") / "store", []
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            self.processes.append(context.Process(target=_serve, args=(rank, self.size, store, theirs), daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)
