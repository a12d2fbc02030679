"""The loop: steps, evaluation, outputs, and what happens when something goes wrong."""

import math
from dataclasses import dataclass

import pytest
import torch
from transformers import AutoTokenizer

from algos import DPO, GRPO, ReMax
from sharding import UserError
from sharding.distributed.phase_timer import PhaseTimer
from tests import plain, tiny
from tests.checkpoints.tools import weights_in


def prompts_by_step(found, generations=2):
    samples = found.samples[::generations]
    return [[s["prompt"] for s in samples if s["step"] == step] for step in sorted({s["step"] for s in samples})]


@pytest.mark.parametrize("algorithm", [GRPO(), ReMax()], ids=type)
def test_online_algorithms_learn(run, algorithm):
    def low_tokens(completion_ids):
        return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]

    settings = {"optim": "adamw", "learning_rate": 0.01, "max_steps": 80, "max_completion_length": 3}
    model = tiny.make_model(initializer_range=0.05)
    rows = run(algorithm, model=model, reward_funcs=[low_tokens], eval_dataset=tiny.QUESTIONS, **settings).metrics
    assert rows[0]["eval_reward"] < 0.4
    assert rows[-1]["eval_reward"] > 0.8


def test_dpo_learns_what_holds_for_unseen_rows(run):
    rows = run(DPO(), optim="adamw", learning_rate=0.003, max_steps=8, eval_fraction=0.34).metrics
    assert rows[0]["eval_loss"] == pytest.approx(math.log(2))
    assert rows[-1]["eval_rewards/accuracies"] == 1


def test_each_epoch_has_each_row_once_in_a_new_order(run):
    settings = {"max_steps": -1, "num_train_epochs": 2, "prompts_per_step": 4, "shuffle_dataset": True}
    found = run(GRPO(num_generations=2), learning_rate=0.01, **settings)
    a, b, c, d = prompts_by_step(found)
    assert (len(a), len(b), found.metrics[-1]["epoch"]) == (4, 2, 2)
    assert sorted(a + b) == sorted(c + d) == sorted(row["prompt"] for row in tiny.QUESTIONS)
    assert a + b != c + d


def test_fewer_rows_than_a_step_are_trained_on(run):
    assert prompts_by_step(run(GRPO(num_generations=2), dataset=tiny.QUESTIONS[:1])) == [["What is 0?"]]


def test_reused_samples_are_drawn_and_logged_once(run):
    found = run(GRPO(num_generations=2, num_iterations=2), max_steps=-1, num_train_epochs=1, learning_rate=0.01)
    assert [row["step"] for row in found.metrics] == [1, 2, 3, 4]
    assert [sample["step"] for sample in found.samples] == [1] * 6 + [3] * 6


def test_the_seed_fixes_a_run_and_evaluation_does_not_disturb_it(run):
    settings = {"max_steps": 3, "learning_rate": 0.02, "shuffle_dataset": True, "lora_r": 2}
    first, again = run(GRPO(), **settings), run(GRPO(), eval_dataset=tiny.QUESTIONS, eval_steps=1, **settings)
    assert torch.equal(first.weights, again.weights)
    assert first.samples != run(GRPO(), seed=1, **settings).samples


@pytest.mark.parametrize("warmup", [2, 0.4])
def test_the_learning_rate_follows_its_schedule(run, warmup):
    rows = run(DPO(), max_steps=5, learning_rate=0.03, lr_scheduler_type="linear", warmup_steps=warmup).metrics
    assert [row["learning_rate"] for row in rows] == pytest.approx([0, 0.015, 0.03, 0.02, 0.01])


def test_clipping_and_weight_decay(run):
    start = tiny.make_model()
    clipped = run(DPO(), max_grad_norm=0.01)
    assert clipped.metrics[0]["grad_norm"] > 0.1
    assert float((clipped.weights - plain.weights(start)).norm()) == pytest.approx(0.01, rel=1e-3)
    decayed = run(GRPO(), reward_funcs=[tiny.listed_reward(0)], optim="adamw", weight_decay=0.5).model
    assert torch.equal(decayed.lm_head.weight, start.lm_head.weight / 2)
    assert torch.equal(decayed.model.norm.weight, start.model.norm.weight)


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, [0, 5]),
        ({"eval_steps": 3}, [0, 3, 5]),
        ({"eval_strategy": "epoch", "eval_on_start": False}, [2, 4, 5]),
        ({"eval_strategy": "steps", "logging_steps": 4}, [0, 4, 5]),
        ({"eval_strategy": "no"}, []),
    ],
    ids=str,
)
def test_evaluation_runs_before_during_and_after(run, settings, steps):
    rows = run(DPO(), max_steps=5, learning_rate=0.01, eval_dataset=tiny.PAIRS[:2], **settings).metrics
    assert [row["step"] for row in rows if "eval_loss" in row] == steps
    assert [row["step"] for row in rows if "loss" in row] == [1, 2, 3, 4, 5]


def test_held_out_prompts_are_never_trained_on(run):
    calls = []

    def spy(prompts):
        calls.append(set(prompts))
        return [0] * len(prompts)

    run(GRPO(), dataset=tiny.QUESTIONS * 2, reward_funcs=[spy], eval_fraction=0.34, prompts_per_step=12)
    before, trained, after = calls
    assert (len(before), len(trained), before & trained, after) == (2, 4, set(), before)


def test_evaluation_by_steps_takes_the_test_split_or_says_what_is_missing(run):
    assert "eval_loss" in run(DPO(), dataset={"train": tiny.PAIRS, "test": tiny.PAIRS}, eval_steps=1).metrics[0]
    with pytest.raises(UserError, match="--eval_dataset, --eval_fraction"):
        run(DPO(), eval_strategy="steps")


def test_a_step_logs_its_time_by_phase(run, monkeypatch):
    """On a clock that only a reward moves."""
    now = [0.0]

    def slow(completion_ids):
        now[0] += 5
        return tiny.spread_reward(completion_ids)

    monkeypatch.setattr(PhaseTimer, "_timestamp", lambda _: now[0])
    others = ("sampling", "reference", "forward_backward", "optimizer", "sync", "wait/sampling", "wait/sync")
    for row in run(GRPO(beta=0.1), reward_funcs=[slow], max_steps=2, learning_rate=0.01).metrics:
        times = {name.removesuffix("_time"): x for name, x in row.items() if name.endswith("_time")}
        assert times == {"step": 5, "rewards": 5, "wait/rewards": 5} | dict.fromkeys(others, 0)


def test_a_phase_within_another_counts_once(monkeypatch):
    ticks = iter([0, 1, 3, 7, 8, 10])
    monkeypatch.setattr(PhaseTimer, "_timestamp", lambda _: next(ticks))
    clock = PhaseTimer(torch.device("cpu"))
    with clock.phase("sampling"), clock.phase("sync"):
        pass
    assert {name: x for name, x in clock.metrics().items() if x} == {
        "step_time": 10,
        "sampling_time": 3,
        "sync_time": 4,
    }


def test_the_logs_hold_each_steps_metrics_and_samples(run, tokenizer):
    found = run(
        GRPO(num_generations=2, beta=0.1), max_steps=3, learning_rate=0.01, log_completions_steps=2, save_steps=2
    )
    assert plain.read_lines(found.output_dir / "metrics.jsonl") == found.metrics
    assert {"step", "step_time", "loss", "grad_norm", "kl", "entropy", "rewards/spread_reward/mean"} < set(
        found.metrics[0]
    )
    assert [sample["step"] for sample in found.samples] == [1] * 6 + [3] * 6
    for sample in found.samples:
        assert sample["prompt"] in tokenizer.decode(sample["prompt_ids"])
        assert [sample["reward"]] == tiny.spread_reward([sample["completion_ids"]])
    assert [path.name for path in found.output_dir.glob("checkpoint-*")] == ["checkpoint-2"]


def test_rows_that_cannot_teach_are_dropped_and_counted(run, caplog):
    rows = [
        {"prompt": "a", "chosen": "b", "rejected": "b"},
        {"prompt": "a", "chosen": "x" * 40 + "b", "rejected": "x" * 40 + "c"},
        {"prompt": "x" * 40, "chosen": "b", "rejected": "c"},
        {"prompt": "a", "chosen": "x" * 40, "rejected": "c"},
    ]
    assert run(DPO(max_length=30), dataset=rows).metrics[0]["epoch"] == 1
    for words in ("are identical (first: the data set, row 1)", "identical within", "alone fills", "1 answers"):
        assert words in caplog.text
    with pytest.raises(UserError, match="No training rows are left"):
        run(DPO(max_length=30), dataset=rows[:3])


def test_samples_end_with_the_models_context(run, caplog):
    model = tiny.make_model("gpt2", max_position_embeddings=24)
    found = run(GRPO(), model=model, dataset=[{"prompt": "x" * 18}, {"prompt": "x" * 23}], prompt_format="plain")
    assert max(len(sample["prompt_ids"] + sample["completion_ids"]) for sample in found.samples) == 24
    assert "dropped 1 because the text is too long" in caplog.text


def test_an_earlier_run_is_replaced_only_when_asked(run, tmp_path):
    folder = run(GRPO(), use_peft=True, save_steps=1).output_dir
    (folder / "README.md").write_text("mine")
    with pytest.raises(UserError, match="--overwrite_output_dir"):
        run(DPO(), output_dir=folder)
    found = run(DPO(), output_dir=folder, overwrite_output_dir=True)
    assert torch.equal(weights_in(folder), found.weights)
    assert len(plain.read_lines(folder / "metrics.jsonl")) == 1
    assert not {"completions.jsonl", "checkpoint-1", "adapter_config.json"} & {path.name for path in folder.iterdir()}
    assert (folder / "README.md").read_text() == "mine"
    with pytest.raises(UserError, match="starts from"):
        run(DPO(), model=folder, output_dir=folder, overwrite_output_dir=True)
    with pytest.raises(UserError, match="not a writable folder"):
        run(DPO(), output_dir=folder / "README.md" / "run")


def test_a_failing_reward_leaves_the_weights_so_far(run, tmp_path):
    results = iter([[0, 1] * 3])
    model = tiny.make_model()
    with pytest.raises(UserError, match="ZeroDivisionError"):
        run(
            GRPO(num_generations=2),
            model=model,
            reward_funcs=[lambda: next(results, None) or 1 / 0],
            reward_retry_seconds=0,
            max_steps=9,
            output_dir=tmp_path,
        )
    assert torch.equal(weights_in(tmp_path / "checkpoint-1"), plain.weights(model))


def broken(place, steps, value):
    """A GRPO and a model in which `place` gets `value` during `steps`."""
    model, now = tiny.make_model(), {"broken": False}

    @dataclass(kw_only=True)
    class Broken(GRPO):
        def collect(self, step):
            now["broken"] = step.number in steps
            return super().collect(step)

        def loss(self, batch):
            shares = super().loss(batch)
            return shares | {"loss": shares["loss"] + value} if now["broken"] and place == "loss" else shares

    def spoil(here):
        return lambda x: x * value if now["broken"] and place == here else x

    model.model.norm.register_forward_hook(lambda _, __, output: spoil("logits")(output))
    model.lm_head.weight.register_hook(spoil("gradient"))
    return Broken(), model


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("place", ["logits", "loss", "gradient"])
def test_a_bad_step_is_not_applied_and_repeats_stop_the_run(run, tmp_path, caplog, place, value):
    settings = {"optim": "adamw", "learning_rate": 1e-3}
    good = run(GRPO(), **settings).weights

    algorithm, model = broken(place, {2, 3, 5}, value)
    found = run(algorithm, model=model, max_steps=6, save_steps=3, **settings)
    assert f"Step 2: NaN or inf in the {place}" in caplog.text
    assert [row["grad_norm"] is None for row in found.metrics] == [False, True, True, False, True, False]
    assert torch.equal(weights_in(found.output_dir / "checkpoint-3"), good)
    assert found.weights.isfinite().all()
    assert not torch.equal(found.weights, good)

    algorithm, model = broken(place, range(2, 9), value)
    with pytest.raises(FloatingPointError, match="Steps 2 to 4 all gave NaN"):
        run(algorithm, model=model, max_steps=8, output_dir=tmp_path / "stopped", **settings)
    assert torch.equal(weights_in(tmp_path / "stopped/checkpoint-4"), good)


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_weights_that_an_update_broke_are_not_passed_off_as_a_model(run, tmp_path, steps):
    with pytest.raises(FloatingPointError, match="weights give NaN or inf too"):
        run(DPO(), model=tiny.make_model("gpt2"), learning_rate=1e30, max_steps=steps, output_dir=tmp_path)
    assert not (tmp_path / "model.safetensors").exists()


def test_a_short_run_with_no_update_fails(run):
    algorithm, model = broken("loss", {1, 2}, math.nan)
    with pytest.raises(FloatingPointError, match=r"Steps 1 to 2 .*last good weights"):
        run(algorithm, model=model, max_steps=2)


def test_another_trainers_files_are_left_alone(run, tmp_path):
    (tmp_path / "theirs/checkpoint-1").mkdir(parents=True)
    with pytest.raises(UserError, match="checkpoint-1 was not written by"):
        run(DPO(), output_dir=tmp_path / "theirs", save_steps=1, overwrite_output_dir=True)
    (tmp_path / "config.yaml").write_text("seed: 1  # mine")
    with pytest.raises(UserError, match=r"its config\.yaml"):
        run(DPO(), output_dir=tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "seed: 1  # mine"


def test_a_run_that_failed_before_its_first_step_can_be_started_again(run, tmp_path):
    with pytest.raises(UserError, match="every completion"):
        run(GRPO(), reward_funcs=[lambda: 1 / 0], output_dir=tmp_path)
    assert len(run(GRPO(), output_dir=tmp_path).metrics) == 1


def test_overwriting_spares_an_adapters_base_and_leaves_no_stale_template(run):
    base = run(DPO()).output_dir
    adapter = run(DPO(), model=base, use_peft=True).output_dir
    with pytest.raises(UserError, match="starts from"):
        run(DPO(), model=adapter, output_dir=base, overwrite_output_dir=True)
    run(DPO(), tokenizer=tiny.make_tokenizer(template=None), output_dir=base, overwrite_output_dir=True)
    assert AutoTokenizer.from_pretrained(base).chat_template is None


def test_a_stored_config_does_not_overwrite(run, model_dir, jsonl, capsys):
    folder = run(
        DPO(), model=model_dir, tokenizer=None, dataset=jsonl(tiny.PAIRS), overwrite_output_dir=True
    ).output_dir
    with pytest.raises(SystemExit):
        DPO.main(["--config", str(folder / "config.yaml")])
    assert "holds an earlier run" in capsys.readouterr().err


def test_runs_that_start_together_get_folders_of_their_own(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda *_: "now")
    assert run(DPO(), output_dir=None).output_dir != run(DPO(), output_dir=None).output_dir
