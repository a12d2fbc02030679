"""The benchmark's command, at tiny size. No time is asserted."""

import json
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

from benchmarks.speed.supervised import difference_in_work
from benchmarks.speed.trainers import run_ours, run_trl
from benchmarks.speed.workloads import WORKLOADS, Peer, make_job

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


def test_sft_gives_both_trainers_the_same_tokens_packed_or_not(saved_model, tmp_path, jsonl):
    problems = [{"question": f"What is {'1 + ' * n}{n}?", "answer": f"It is {2 * n}." * (n % 3 + 1)} for n in range(20)]
    jsonl(problems, "gsm8k_train.jsonl")
    model = saved_model(max_position_embeddings=1024)
    job = make_job(WORKLOADS["sft"], Namespace(data=tmp_path, model=str(model), device="cpu"), steps=2)
    ours = run_ours(job, str(tmp_path / "ours"))
    assert ours[1]["num_tokens"] - ours[0]["num_tokens"] > 16 * 300

    for peer in (Peer(4), WORKLOADS["sft"].packed_peer, Peer(2, padding_free=True)):
        assert difference_in_work(job, ours, run_trl(job, str(tmp_path / "trl"), peer)) is None
    cut_short = run_trl(job, str(tmp_path / "trl"), Peer(1, pack_length=380))
    assert "tokens and a loss of" in difference_in_work(job, ours, cut_short)


def test_missing_data_is_named(tmp_path):
    done = bench("--data", tmp_path)
    assert done.returncode == 1
    assert "gsm8k_train.jsonl. Give its folder with --data" in done.stderr
