"""The activations that a CPU rank holds for one long sequence, alone and with a sequence-parallel partner. Linux only.

python -m benchmarks.sequence_parallel_memory
"""

from __future__ import annotations

import argparse
import os
import random
import subprocess
import sys

import psutil
from transformers.utils.logging import disable_progress_bar

from benchmarks.sharded_memory import ENVIRONMENT, peak
from rollout import Completion, Group, choose_logprob_path, make_microbatches
from sharding import Ranks, SharderOptions, make_sharder


def resident() -> float:
    """GB."""
    return psutil.Process().memory_info().rss / 1e9


def one_sequence(tokens: int) -> list[Group]:
    """Random tokens, of which all but the first are trained on."""
    stream = random.Random(0)
    ids = [stream.randrange(100, 300) for _ in range(tokens)]
    return [Group(ids[:1], [Completion(ids[1:])])]


def one_rank(args: argparse.Namespace) -> None:
    disable_progress_bar()
    with Ranks(use_cpu=True) as ranks:
        options = SharderOptions(
            sharding=args.sharding, sequence_parallel_size=ranks.size, gradient_checkpointing=args.checkpointing
        )
        with make_sharder(options, ranks) as sharder:
            sharder.load_policy(args.model)
            with choose_logprob_path(sharder.policy, args.tokens) as path:
                # The first pass is short. It allocates the gradients, which are no activations.
                for tokens in (8, args.tokens):
                    [microbatch] = make_microbatches(one_sequence(tokens), sharder, path)
                    before = resident()
                    peak()
                    loss = -microbatch.score(sharder.policy).logps.mean()
                    saved = resident() - before
                    sharder.backward(loss)
                    most = peak() - before
        for rank, (its_saved, its_most) in enumerate(ranks.gather_on_first((saved, most))):
            print(
                f"Rank {rank} of {ranks.size}: {its_saved:.3f} GB after the forward pass, {its_most:.3f} GB at the "
                f"peak. Loss {loss.item():.5f}.",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--sharding", default="ddp")
    parser.add_argument("--checkpointing", action="store_true")
    args = parser.parse_args()
    if "RANK" in os.environ:
        one_rank(args)
        return
    for ranks in (1, 2):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
        own = ["-m", __spec__.name, *sys.argv[1:]]
        subprocess.run([*torchrun, "--nproc-per-node", str(ranks), *own], check=True, env=ENVIRONMENT)


if __name__ == "__main__":
    main()
