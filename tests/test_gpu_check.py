"""The parts of `make gpu-check` that its rehearsal does not reach, or does not judge."""

import json
import math
import shlex
import sys
import time
from dataclasses import asdict, replace

import pytest
import torch
from filelock import FileLock
from transformers import Qwen3Config

from benchmarks.gpu import __main__ as check
from benchmarks.gpu import peer, runner
from benchmarks.gpu.card import Card
from benchmarks.gpu.limits import Decoding, weights_read
from benchmarks.gpu.marked_tests import count_tests
from benchmarks.gpu.plan import Piece, allowance
from benchmarks.gpu.results import DONE, FAILED, NOT_RUN, Results
from benchmarks.gpu.rows import Data
from benchmarks.gpu.summary import summarize
from benchmarks.gpu.tokenizer import make_tokenizer
from benchmarks.gpu.weights import make_model
from benchmarks.gpu.workloads import QWEN3_1_7B, QWEN3_8B, WORKLOADS
from benchmarks.speed.process import Failed, OutOfTime, execute
from benchmarks.speed.workloads import Peer

CARD = Card("H100", memory_gb=85.0, matmul_flops=8e14, bandwidth=3e12, versions={"torch": "2.11.0"})
END = 2


def make_runner(folder, card=CARD):
    return runner.Runner(
        card=card,
        device="cuda",
        workloads=WORKLOADS,
        data=Data.synthetic(),
        timed_steps=None,
        scratch=folder,
        output=folder,
        log=folder / "log.txt",
    )


@pytest.mark.parametrize(("shape", "billions"), [(QWEN3_1_7B, 1.72), (QWEN3_8B, 8.19 - 0.62)], ids=["1.7B", "8B"])
def test_a_decode_step_reads_qwen3s_weights_without_an_untied_embedding(shape, billions):
    assert weights_read(Qwen3Config(**asdict(shape))) / 1e9 == pytest.approx(billions, abs=0.01)


def test_a_prompt_is_read_once_a_step_while_any_of_its_samples_goes_on():
    decoding = Decoding(seconds=1.0, steps=3, groups=[(100, [4, 2]), (50, [1, 1])])
    assert decoding.cached_tokens_read == (100 + 1 + 1) + (100 + 2) + (100 + 3)


@pytest.mark.parametrize("shape", [QWEN3_1_7B, QWEN3_8B], ids=["tied", "untied"])
def test_the_models_samples_have_geometric_lengths(shape):
    lm = make_model(replace(shape.tiny(), mean_length=10), END, pad_token=0, device="cpu").float()
    samples = lm.generate(torch.full((600, 5), 7), do_sample=True, top_k=0, max_new_tokens=60)[:, 5:]
    lengths = 1 + ((samples == END).cumsum(1) == 0).sum(1).float()
    assert lengths.mean() == pytest.approx(10, rel=0.15)
    assert lengths.std() == pytest.approx(math.sqrt(10 * 9), rel=0.2)


def test_every_id_of_the_padded_vocabulary_decodes():
    tokenizer = make_tokenizer(Data.synthetic().texts, 2000)
    assert len(tokenizer) == 2000
    assert all(tokenizer.decode([index]) for index in range(2000))


def test_long_prompts_have_their_length_and_starts_of_their_own():
    data = Data.synthetic()
    tokenizer = make_tokenizer(data.texts, 512)
    workload = WORKLOADS["gpu-grpo-long"].tiny()
    rows = data.step_rows(workload, tokenizer)
    prompts = [tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"] for row in rows]
    assert list(map(len, prompts)) == pytest.approx([workload.prompt_tokens] * workload.prompts, abs=2)
    assert len({tuple(prompt[:20]) for prompt in prompts}) == workload.prompts


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_of_trls_micro_batches_divides_the_step(name):
    workload = WORKLOADS[name]
    size = workload.prompts * workload.samples if workload.algorithm == "grpo" else workload.prompts
    assert all(size % choice.microbatch == 0 for choice in workload.peers_for("generate", memory_gb=150))


def test_every_piece_is_planned_with_ours_before_any_of_trls():
    pieces = check.parse([]).pieces
    assert [piece.part for piece in pieces] == ["tests", "offloading", *["workloads"] * 11, "profile"]
    assert [piece.is_peer for piece in pieces[2:-1]] == [False] * 4 + [True] * 7


def test_the_command_for_a_piece_runs_it_alone_into_the_same_folder():
    args = check.parse(["--output", "my results", "--steps", "3"])
    for piece in args.pieces:
        flags = shlex.split(check.command_for(piece, args))[-1].removeprefix("ARGS=")
        again = check.parse(shlex.split(flags))
        assert again.pieces == [piece]
        assert again.output == args.output
        assert again.steps == args.steps


def test_no_piece_takes_the_time_of_the_others():
    slow = Piece("workloads", "gpu-grpo", "trl")
    profile = Piece("profile", "gpu-grpo")
    assert allowance(Piece("tests"), [slow, profile], left=600, whole=600) < 300
    assert allowance(slow, [profile], left=100, whole=600) < 50
    assert allowance(profile, [], left=500, whole=600) == 500


def test_a_timeout_ends_a_process_with_its_children(tmp_path):
    lock = tmp_path / "lock"
    child = f"import filelock, time\nwith filelock.FileLock({str(lock)!r}): print('held', flush=True); time.sleep(60)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    with pytest.raises(OutOfTime):
        execute([sys.executable, "-c", parent], timeout=3, log=tmp_path / "log.txt")
    assert "held" in (tmp_path / "log.txt").read_text()
    with FileLock(lock, timeout=10):
        pass


def test_what_does_not_fit_is_saved_with_its_command(tmp_path):
    args = check.parse([])
    check.run_pieces(make_runner(tmp_path), Results(tmp_path, CARD), args, deadline=time.monotonic())
    saved = json.loads((tmp_path / "results.json").read_text())["pieces"]
    assert [piece["status"] for piece in saved.values()] == [NOT_RUN] * len(args.pieces)
    assert "--workloads gpu-lora --trainers trl-continuous" in summarize(Results(tmp_path, CARD), judged=True)


@pytest.mark.parametrize(
    ("trainer", "status", "rehearse", "expected"),
    [
        ("trl", NOT_RUN, False, True),
        ("trl", NOT_RUN, True, False),
        ("trl", FAILED, False, False),
        ("policy-zoo", NOT_RUN, False, False),
        ("policy-zoo", DONE, True, True),
    ],
)
def test_only_trl_on_a_gpu_may_outlast_the_deadline(tmp_path, trainer, status, rehearse, expected):
    piece = Piece("workloads", "gpu-grpo", trainer)
    results = Results(tmp_path, CARD)
    results.record(piece.name, {"status": status})
    assert check.succeeded(results, [piece], rehearse) is expected


def test_trl_descends_to_the_largest_micro_batch_that_fits(tmp_path, monkeypatch):
    tried = []

    def alone(function, *arguments, **_):
        if function is runner.save_model:
            return {"gpu-grpo": []}
        choice = arguments[1]
        tried.append((choice.sampler, choice.microbatch))
        return {"fits": True} if choice.microbatch <= 8 else None

    monkeypatch.setattr(runner, "alone", alone)
    on_a_larger_card = make_runner(tmp_path, replace(CARD, memory_gb=150.0))
    for trainer in ("trl", "trl-continuous"):
        assert on_a_larger_card.run(Piece("workloads", "gpu-grpo", trainer), seconds=100) == {"fits": True}
    assert tried == [("generate", 32), ("generate", 16), ("generate", 8), ("continuous", 8)]


def test_only_a_lack_of_memory_in_the_update_asks_for_a_smaller_micro_batch(monkeypatch):
    from benchmarks.gpu.trl_grpo import SamplingError

    def measure(error):
        def run_trl(*_):
            raise error

        monkeypatch.setattr(peer, "run_trl", run_trl)
        return peer.measure_trl(None, Peer(8), "")

    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "")  # so that it is put back
    assert measure(torch.OutOfMemoryError("CUDA out of memory.")) is None
    assert measure(RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")) is None
    for error in (SamplingError("CUDA out of memory."), RuntimeError("an illegal memory access")):
        with pytest.raises(type(error)):
            measure(error)


def test_a_run_in_which_every_test_is_skipped_fails(tmp_path):
    report = tmp_path / "report.xml"
    report.write_text("<testsuite><testcase><skipped/></testcase><testcase/></testsuite>")
    assert count_tests(report) == {"passed": 1, "skipped": 1}
    report.write_text("<testsuite><testcase><skipped/></testcase></testsuite>")
    with pytest.raises(Failed, match="skipped"):
        count_tests(report)


def test_results_from_other_libraries_are_not_kept(tmp_path):
    Results(tmp_path, CARD).record("tests", {"status": DONE})
    assert Results(tmp_path, replace(CARD, bandwidth=2.9e12)).status("tests") == DONE
    assert Results(tmp_path, replace(CARD, versions={"torch": "2.13.0"})).status("tests") == NOT_RUN


def test_the_summary_judges_against_trls_best_and_says_what_it_lacks(tmp_path):
    results = Results(tmp_path, CARD)
    run = {"status": DONE, "peak_gb": 50.0}
    ours = {"step_seconds": 10.0, "phase_seconds": {}, "matmul_share": 0.45, "decode_over_bound": 2.6}
    results.record("gpu-grpo/policy-zoo", run | ours)
    assert "speed over TRL's best: not measured" in summarize(results, judged=True)

    results.record("gpu-grpo/trl", run | {"step_seconds": 40.0, "peer": {"microbatch": 8}})
    summary = summarize(results, judged=True)
    assert "4.00x, met (at least 3.00x), but without trl-continuous" in summary
    assert "45.0%, met" in summary
    assert "2.60x, MISSED (at most 2.50x)" in summary

    results.record("gpu-grpo/trl-continuous", run | {"step_seconds": 20.0, "peer": {"microbatch": 8}})
    assert "2.00x, MISSED (at least 3.00x)\n" in summarize(results, judged=True)
    assert "MISSED" not in summarize(results, judged=False)


def test_the_summary_gives_offloadings_time_and_memory_on_and_off(tmp_path):
    results = Results(tmp_path, CARD)
    runs = {"off": {"seconds": 2.0, "peak_gb": 25.0}, "on": {"seconds": 2.1, "peak_gb": 21.5}}
    results.record("offloading", {"status": DONE, "model": "1.7B", "tokens": 32768} | runs)
    summary = summarize(results, judged=True)
    assert "off: 2.00 s forward and backward, peak 25.0 GB\n  on: 2.10 s forward and backward, peak 21.5 GB" in summary


def test_without_a_gpu_it_points_to_the_rehearsal(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(check, "alone", lambda function, *arguments, **_: function(*arguments))
    with pytest.raises(SystemExit, match=r"no CUDA device.*--rehearse"):
        check.find_card("cuda", timeout=60)
