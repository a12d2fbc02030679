"""The benchmark's command, at tiny size. No time is asserted."""

import json
import subprocess
import sys
from argparse import Namespace
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace

from benchmarks.speed import slow_tools
from benchmarks.speed.episodes import make_rollout_func
from benchmarks.speed.supervised import difference_in_work
from benchmarks.speed.trainers import run_ours, run_trl
from benchmarks.speed.workloads import WORKLOADS, Episodes, Peer, make_job
from tests import plain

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


def agent_job(saved_model, folder, jsonl):
    jsonl([{"question": f"What is {n} + {n}?", "answer": f"It is {2 * n}."} for n in range(400)], "gsm8k_train.jsonl")
    model = saved_model(max_position_embeddings=1024)
    workload = replace(WORKLOADS["agent"], episodes=Episodes(prompt_tokens=60, turn_tokens=3, observation_tokens=10))
    return make_job(workload, Namespace(data=folder, model=str(model), device="cpu"), steps=2)


def test_agent_gives_both_trainers_the_same_turns(saved_model, tokenizer, tmp_path, jsonl):
    job = agent_job(saved_model, tmp_path, jsonl)
    assert run_ours(job, str(tmp_path / "ours"))[1]["episodes/mean_turns"] == 4
    ours = plain.read_lines(tmp_path / "ours/completions.jsonl")[-1]
    turns = groupby(zip(ours["completion_ids"], ours["completion_mask"], strict=True), key=itemgetter(1))
    sampled = ([token for token, _ in turn] for is_sampled, turn in turns if is_sampled)

    # With our samples in place of TRL's own, its episode has to be ours, id for id.
    trainer = SimpleNamespace(
        processing_class=tokenizer, _generate_single_turn=lambda *_: ([next(sampled)], None, None)
    )
    theirs = make_rollout_func(job.rows)([job.rows[-1]["prompt"]], trainer)
    assert theirs["prompt_ids"] == [ours["prompt_ids"]]
    assert theirs["completion_ids"] == [ours["completion_ids"]]
    assert theirs["env_mask"] == [ours["completion_mask"]]
    assert 4 <= run_trl(job, str(tmp_path / "trl"), Peer(8))[1]["completions/mean_length"] <= 4 * 3


def test_slow_tools_reports_each_timed_step(saved_model, tmp_path, jsonl, monkeypatch, capsys):
    job = agent_job(saved_model, tmp_path, jsonl)
    monkeypatch.setattr(slow_tools, "make_job", lambda *_: job)  # at the smaller size
    monkeypatch.setattr(sys, "argv", f"slow_tools --data {tmp_path} --steps 1 --longest_sleep 0.01".split())
    slow_tools.main()
    assert capsys.readouterr().out.count("The slowest episode slept 0.0 s") == 1
