"""The benchmark's command, at tiny size. No time is asserted."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def bench(*arguments):
    command = [sys.executable, "-m", "benchmarks.speed", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_it_runs_both_trainers_and_writes_the_ratios(model_dir, tmp_path, jsonl):
    def turn(role, text):
        return [{"role": role, "content": text}]

    pair = {"chosen": turn("assistant", "yes"), "rejected": turn("assistant", "no")}
    jsonl([pair | {"prompt": turn("user", f"What is {n}?")} for n in range(8)], "gsm8k_pairs.jsonl")
    results = tmp_path / "results.json"
    done = bench("--model", model_dir, "--data", tmp_path, "--workloads", "dpo", "--steps", 1, "--results", results)
    assert done.returncode == 0, done.stderr
    [(name, ratios)] = json.loads(results.read_text()).items()
    assert (name, set(ratios)) == ("dpo", {"speedup", "memory_ratio"})
    assert f"{ratios['speedup']:.2f} times the speed, in {ratios['memory_ratio']:.2f} of the memory" in done.stdout


def test_missing_data_is_named(tmp_path):
    done = bench("--data", tmp_path)
    assert done.returncode == 1
    assert "gsm8k_train.jsonl. Give its folder with --data" in done.stderr
