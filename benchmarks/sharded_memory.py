"""What a rank holds, and its peak memory in each phase of a short DPO run on CPUs. Linux only.

python benchmarks/sharded_memory.py --data FOLDER    # the folder holds gsm8k_pairs.jsonl
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

LAYOUTS = {"fsdp2": 2, "zero3": 2, "zero2": 2, "none": 1}  # and their ranks
# By default glibc keeps freed blocks of up to 32 MB, which would count as memory in use.
ENVIRONMENT = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}


def peak() -> float:
    """GB of resident memory at most, since the last call."""
    kibibytes = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]
    Path("/proc/self/clear_refs").write_text("5")
    return int(kibibytes) * 1024 / 1e9


def held(sharder, reference) -> float:
    """GB of weights, optimizer state and reference. Each storage counts once and whole, gathered weights too."""
    tensors = [weight for group in sharder.optimizer.param_groups for weight in group["params"]]
    tensors += [value for state in sharder.optimizer.state.values() for value in state.values()]
    for weight in (*sharder.policy.module.parameters(), *reference.module.parameters()):
        tensors += [weight, getattr(weight, "ds_tensor", weight)]
    storages = [(x.to_local() if hasattr(x, "to_local") else x).untyped_storage() for x in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) / 1e9


def one_rank(args: argparse.Namespace) -> None:
    from algos import DPO, train
    from algos.trainer.trainer import Trainer
    from sharding import Sharder

    figures, run, save, references = {"imports": peak()}, Trainer.run, Sharder.save, []

    def after_loading(trainer: Trainer) -> None:
        figures["loading"] = peak()
        references.append(trainer.learner.reference.model)
        run(trainer)

    def after_training(sharder: Sharder, *arguments: object) -> None:
        figures["training"], figures["held"] = peak(), held(sharder, references[0])
        save(sharder, *arguments)
        figures["saving"] = peak()

    rows = [json.loads(line) for line in (args.data / "gsm8k_pairs.jsonl").read_text("utf-8").splitlines()[:8]]
    with patch.object(Trainer, "run", after_loading), patch.object(Sharder, "save", after_training):
        result = train(
            DPO(),
            model=args.model,
            dataset=rows,
            sharding=args.layout,
            output_dir=args.scratch / "run",
            prompts_per_step=4,
            max_steps=2,
            max_tokens_per_microbatch=1,
            gradient_checkpointing=True,
            use_cpu=True,
            disable_tqdm=True,
        )
    figures["last loss"] = result.metrics[-1]["loss"]
    (args.scratch / f"{os.environ['RANK']}.json").write_text(json.dumps(figures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layout", help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.layout:
        return one_rank(args)
    for layout, ranks in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as scratch:
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
            own = [__file__, *sys.argv[1:], "--layout", layout, "--scratch", scratch]
            subprocess.run([*torchrun, "--nproc-per-node", str(ranks), *own], check=True, env=ENVIRONMENT)
            by_rank = [json.loads(path.read_text()) for path in Path(scratch).glob("*.json")]
        most = ", ".join(f"{name} {max(figures[name] for figures in by_rank):.4f}" for name in by_rank[0])
        print(f"{layout} on {ranks} rank(s), the most in any rank, in GB: {most}", flush=True)


if __name__ == "__main__":
    main()
