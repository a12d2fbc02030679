"""Training on a Rollout that has its own weights: syncs, the gap, its correction, and sampling ahead."""

import math
import sys
import threading

import pytest
import torch
import yaml

from algos import GRPO, ReMax, RunError, train
from algos.trainer.importance_sampling import ImportanceSamplingCorrection
from algos.trainer.options import ImportanceSamplingOptions
from benchmarks import staleness as benchmark
from examples.engine import SecondCopy
from rollout import Completion
from sharding import Ranks
from sharding.backends.replicated import Replicated
from tests import plain, tiny

OUTSIDE = {"rollout": "examples.engine:SecondCopy"}
MEAN, MAX = (f"sampling/sampling_logp_difference/{name}" for name in ("mean", "max"))
REMOVED = "sampling/frac_removed_tokens"
MODE = "vllm_importance_sampling_mode"


@pytest.fixture
def calls(monkeypatch):
    """The Rollout's calls, by their first letters."""
    made = []
    for name in ("sync", "generate"):

        def spy(self, *args, method=getattr(SecondCopy, name)):  # noqa: B008
            made.append(method.__name__[0])
            return method(self, *args)

        monkeypatch.setattr(SecondCopy, name, spy)
    return made


def test_weights_are_sent_only_after_a_change_and_also_for_evaluation(run, calls):
    settings = {"max_steps": 4, "learning_rate": 0.01, "eval_dataset": tiny.QUESTIONS[:1], "eval_steps": 2}
    found = run(GRPO(num_generations=2, num_iterations=2), **settings, **OUTSIDE)
    assert "".join(calls) == "sg" + "g" + "sg" + "g" + "sg"
    assert max(row[MAX] for row in found.metrics if "loss" in row) < 1e-4


def shifted_model():
    model = tiny.make_model()
    model.lm_head.weight.data *= 0.9
    return model


@pytest.mark.parametrize("mode", ["token_truncate", "token_mask", "sequence_truncate", "sequence_mask", None])
@pytest.mark.parametrize("algorithm", [GRPO(temperature=0.8, top_k=30), ReMax(temperature=0.8)], ids=type)
def test_the_correction_equals_plain_torchs(run, monkeypatch, algorithm, mode):
    monkeypatch.setattr(SecondCopy, "sync", lambda self: self.model.load_state_dict(shifted_model().state_dict()))
    low, high = (0.9, 1.15) if str(mode).startswith("token") else (0.7, 1.5)
    settings = {"mode": mode or "token_mask", "correction": bool(mode), "clip_min": low, "clip_max": high}
    settings = {f"vllm_importance_sampling_{name}": value for name, value in settings.items()}
    found, model = run(algorithm, max_sampling_logp_difference=0, **settings, **OUTSIDE), tiny.make_model()

    terms, gaps, weights = [], [], []
    for sample in found.samples:
        ours, theirs = (
            plain.logps(m, sample["prompt_ids"], sample["completion_ids"], 0.8) for m in (model, shifted_model())
        )
        gap = (ours - theirs).detach()
        ratio = gap.exp() if str(mode).startswith("token") else gap.sum().exp()
        weight = ratio.clamp(low, high) if str(mode).endswith("truncate") else ratio * (ratio >= low) * (ratio <= high)
        terms.append(-sample["advantage"] * (weight if mode else 1) * ours)
        gaps += gap.abs().tolist() if sample["advantage"] else []
        weights += weight.expand_as(gap).tolist() if sample["advantage"] else []
    found.assert_update(lambda _: torch.cat(terms).mean(), model)
    [row] = found.metrics
    assert (row[MEAN], row[MAX]) == pytest.approx((sum(gaps) / len(gaps), max(gaps)), abs=1e-4)
    assert not mode or 0.1 < row["sampling/frac_modified_importance_sampling_ratio"] < 0.9
    removed = sum(weight < 0.1 for weight in weights) / len(weights)
    assert row.get(REMOVED) == (pytest.approx(removed) if mode else None)


def metrics_of(samples, ranks, mode):
    """Each of `samples` has the log-prob gaps of a completion, with None for a token outside the mask."""
    completions = []
    for gaps in samples:
        mask = [gap is not None for gap in gaps]
        completions.append(Completion([3] * len(gaps), mask, gap=torch.tensor([9.0 if x is None else x for x in gaps])))
    options = ImportanceSamplingOptions(vllm_importance_sampling_mode=mode)
    return ImportanceSamplingCorrection(options, ranks, sampler_has_own_weights=True).metrics(completions)


# The first sample's weight is e^-3, the second's e^2 and so over the bound, and the third's 1.
GAPS = [[-0.5] * 6, [2.0, None, 0.0], [0.0, 0.0], [None]]


@pytest.mark.parametrize(
    ("mode", "removed"),
    [("sequence_mask", 0.8), ("sequence_truncate", 0.6), ("token_mask", 0.1), ("token_truncate", 0)],
)
def test_tokens_count_as_removed_if_they_are_masked_or_weigh_almost_nothing(mode, removed):
    assert metrics_of(GAPS, Ranks(use_cpu=True), mode)[REMOVED] == pytest.approx(removed)


@pytest.mark.parametrize("in_first_rank", [0, 1])
@pytest.mark.parametrize("last", [0.25, math.nan])
def test_the_metrics_do_not_depend_on_which_rank_has_a_sample(two_ranks, in_first_rank, last):
    samples = [*GAPS, [last]]

    def work():
        with Ranks(use_cpu=True) as ranks:
            own = samples[in_first_rank:] if ranks.rank else samples[:in_first_rank]
            return metrics_of(own, ranks, "sequence_mask")

    expected = pytest.approx(metrics_of(samples, Ranks(use_cpu=True), "sequence_mask"), nan_ok=True)
    assert list(two_ranks(work)) == [expected, expected]


def stored_mode(found):
    return yaml.safe_load((found.output_dir / "config.yaml").read_text())[MODE]


def test_stale_samples_have_their_own_default_mode_also_under_trls_config(run):
    trl = pytest.importorskip("trl")
    assert stored_mode(run(GRPO())) == "sequence_mask"
    assert stored_mode(run(GRPO(), max_staleness=1)) == "token_truncate"
    assert stored_mode(run(GRPO(), max_staleness=1, **{MODE: "sequence_mask"})) == "sequence_mask"
    assert stored_mode(run(GRPO(), max_staleness=1, args=trl.GRPOConfig(use_cpu=True, bf16=False))) == "token_truncate"


def test_a_resume_keeps_the_checkpoints_mode_unless_one_is_given(run, model_dir, tmp_path):
    settings = {"model": model_dir, "output_dir": tmp_path / "run", "save_steps": 1, "resume_from_checkpoint": True}
    settings |= {"max_staleness": 1, "learning_rate": 0.01}
    run(GRPO(), **settings, **{MODE: "sequence_mask"})
    assert stored_mode(run(GRPO(), max_steps=2, **settings)) == "sequence_mask"
    assert stored_mode(run(GRPO(), max_steps=3, **settings, **{MODE: "token_mask"})) == "token_mask"


def test_log_probs_at_temperature_one_are_compared_with_their_like(run, monkeypatch):
    complete = SecondCopy.complete

    def untempered(self, request, *args):
        completion = complete(self, request, *args)
        completion.sampling_logps = plain.logps(self.model, request.prompt_ids, completion.ids).tolist()
        completion.untempered = True
        return completion

    expected = run(GRPO(temperature=0.5, top_p=0.5), **OUTSIDE)
    monkeypatch.setattr(SecondCopy, "complete", untempered)
    found = run(GRPO(temperature=0.5, top_p=0.5), **OUTSIDE)
    assert found.metrics[0][MAX] < 1e-4
    torch.testing.assert_close(found.weights, expected.weights, rtol=0, atol=1e-3)


@pytest.mark.parametrize("staleness", [0, 1])
@pytest.mark.parametrize("later_rewards", [[0, 1], [1, 1]], ids=["live", "all skipped"])
def test_stale_weights_stop_the_run_before_they_are_trained_on(run, monkeypatch, tmp_path, later_rewards, staleness):
    monkeypatch.setattr(SecondCopy, "sync", lambda self: self.model.load_state_dict(tiny.make_model().state_dict()))
    monkeypatch.setattr(SecondCopy, "remote", True)
    rewards = iter([[0, 1], later_rewards])
    with pytest.raises(RunError, match="stale weights"):
        settings = {"max_steps": 3, "max_staleness": staleness, "output_dir": tmp_path}
        run(GRPO(num_generations=2), reward_funcs=[lambda: next(rewards) * 3], **settings, **OUTSIDE)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]


def test_a_sync_that_fails_ends_the_run_with_a_checkpoint(run, monkeypatch, tmp_path, calls):
    sync = SecondCopy.sync
    monkeypatch.setattr(SecondCopy, "sync", lambda self: 1 / 0 if calls else sync(self))
    with pytest.raises(ZeroDivisionError):
        run(GRPO(), max_steps=2, output_dir=tmp_path, **OUTSIDE)
    assert calls == ["s", "g"]
    assert (tmp_path / "checkpoint-1").exists()


def test_the_next_batch_is_sampled_during_the_update_and_corrected(run, monkeypatch):
    """The update waits for the background batch to start, and that waits for the update: in turn, they would hang."""
    meeting, generate, step = threading.Barrier(2, timeout=60), SecondCopy.generate, Replicated.step
    updates = iter([True, False])

    def meet_and_generate(*args):
        if threading.current_thread() is not threading.main_thread():
            meeting.wait()
        return generate(*args)

    def meet_and_step(*args):
        if next(updates):
            meeting.wait()
        return step(*args)

    settings = {"learning_rate": 0.02, "vllm_importance_sampling_mode": "token_truncate", **OUTSIDE}
    once = run(GRPO(), **settings).model
    monkeypatch.setattr(SecondCopy, "remote", True)
    unchanged = run(GRPO(), max_steps=2, **settings | {"learning_rate": 0})
    monkeypatch.setattr(SecondCopy, "generate", meet_and_generate)
    monkeypatch.setattr(Replicated, "step", meet_and_step)
    found = run(GRPO(), max_steps=2, max_staleness=1, **settings)
    assert found.samples == [sample | {"policy_version": 0} for sample in unchanged.samples]
    assert found.metrics[0][MAX] < 1e-4 < 0.1 < found.metrics[1][MAX]

    terms = []
    for sample in found.samples[24:]:
        now, then = (plain.logps(m, sample["prompt_ids"], sample["completion_ids"]) for m in (once, tiny.make_model()))
        terms.append(-sample["advantage"] * (now - then).detach().exp().clamp(max=3) * now)
    expected = 0.02 * plain.gradient(once, torch.cat(terms).mean())
    assert plain.relative_error(plain.weights(once) - found.weights, expected) < 1e-3


def test_sampling_ahead_goes_with_reuse_evaluation_epochs_and_ranks(two_ranks, model_dir, tmp_path, caplog):
    settings = {"model": model_dir, "dataset": tiny.QUESTIONS, "reward_funcs": [tiny.spread_reward], "max_steps": 6}
    settings |= {"prompts_per_step": 4, "eval_dataset": tiny.QUESTIONS[:1], "eval_steps": 1, "max_staleness": 1}
    settings |= {"optim": "sgd", "learning_rate": 0.01, "use_cpu": True, **OUTSIDE}

    def work(folder):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("examples.engine.SecondCopy.remote", True)
            algorithm = GRPO(num_generations=2, num_iterations=2, max_completion_length=5)
            return train(algorithm, output_dir=tmp_path / folder, **settings).metrics

    alone, (sharded, _) = work("alone"), two_ranks(lambda: work("ranks"))
    assert [row[MEAN] > 1e-4 for row in alone if "loss" in row] == [False] * 2 + [True] * 4
    assert [row.get(MEAN) for row in sharded] == pytest.approx([row.get(MEAN) for row in alone], abs=1e-4)
    assert plain.read_lines(tmp_path / "ranks/completions.jsonl") == plain.read_lines(
        tmp_path / "alone/completions.jsonl"
    )
    assert "did not ask" not in caplog.text


def test_the_benchmark_has_a_row_for_each_mode(monkeypatch, capsys):
    monkeypatch.setattr(
        benchmark, "LONG_SETTINGS", {"max_completion_length": 16, "max_steps": 2, "write_report": False}
    )
    monkeypatch.setattr(sys, "argv", ["staleness", "long", "--modes", "fresh", "token_mask", "--seeds", "1"])
    benchmark.main()
    _, fresh, stale = (line.split("|") for line in capsys.readouterr().out.splitlines() if line.startswith("|"))
    assert [cell.strip() for cell in (fresh[1], fresh[3], stale[1], stale[3])] == ["fresh", "", "token_mask", "0.000"]
