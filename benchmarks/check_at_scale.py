"""The time and peak memory of --check on many rows. Run nothing else meanwhile.

python benchmarks/check_at_scale.py --data FOLDER    # the folder holds gsm8k_train.jsonl and gsm8k_pairs.jsonl
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

CASES = [("grpo", 100_000), ("grpo", 1_000_000), ("dpo", 100_000)]


def numbered(row: dict, number: int) -> dict:
    """No two rows are the same. Their words do repeat, which helps the cache of each word's tokens."""
    if "question" in row:
        return row | {"question": f"{number}. {row['question']}"}
    return row | {"prompt": [{"role": "user", "content": f"{number}. {row['prompt'][0]['content']}"}]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    for algorithm, count in CASES:
        source = args.data / ("gsm8k_pairs.jsonl" if algorithm == "dpo" else "gsm8k_train.jsonl")
        rows = islice(cycle(map(json.loads, source.read_text("utf-8").splitlines())), count)
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
            file.writelines(json.dumps(numbered(row, number)) + "\n" for number, row in enumerate(rows))
            file.flush()
            command = [sys.executable, "-m", f"algos.{algorithm}", "--model", args.model, "--dataset", file.name]
            started = time.perf_counter()
            process = subprocess.Popen([*command, "--check", *["--reward_funcs", "accuracy"] * (algorithm == "grpo")])
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit("--check failed.")
            seconds, peak = time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9
            print(
                f"== {algorithm}, {count:,} rows, {file.tell() / 1e6:.0f} MB: {seconds:.0f} s, {peak:.2f} GB",
                flush=True,
            )


if __name__ == "__main__":
    main()
