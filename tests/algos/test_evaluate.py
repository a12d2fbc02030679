"""`algos.evaluate`, and the same figures from an evaluation during training."""

import json
import math
import os
import shutil
import signal
from itertools import combinations
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch
from transformers import AutoModelForCausalLM

from algos import DPO, GRPO, Callback, Distill, Evaluate, RewardModel, UserError, train
from algos.base.reward_statistics import pass_at_k, standard_errors
from algos.config.yaml_settings import read_config
from algos.export import export
from rollout import Completion, Group
from sharding import Sharder
from tests import plain, tiny
from tests.released.tools import HERE, users_folder
from tests.sharding.layouts import deepspeed_json, share_held

SAMPLING = {"num_generations": 4, "max_completion_length": 8}
ENGINE = "examples.engine:SecondCopy"


def even(completion_ids):
    return [float(sum(ids) % 2 == 0) for ids in completion_ids]


def settings_for(model, folder, **overrides):
    quiet = {"use_cpu": True, "disable_tqdm": True, "write_report": False}
    given = {"model": model, "output_dir": folder, "dataset": tiny.QUESTIONS, "reward_funcs": [even]}
    return quiet | SAMPLING | given | overrides


def results_in(folder):
    return plain.without_timings(json.loads((folder / "results.json").read_text()))


def samples_in(folder):
    return plain.read_lines(folder / "completions.jsonl")


def tokens_in(folder):
    return [row["completion_ids"] for row in samples_in(folder)]


@pytest.fixture
def evaluate(model_dir, tmp_path):
    def evaluate(name="evaluation", model=model_dir, **overrides):
        return train(Evaluate(), **settings_for(model, tmp_path / name, **overrides)).output_dir

    return evaluate


def scored(*rows):
    return [Group([1], [Completion([1], reward=x, scores={"judge": x}) for x in row]) for row in rows]


def test_pass_at_k_is_the_share_of_all_draws_of_k_with_a_right_sample():
    rows = [(0, 0, 0, 0, 0), (1, 0, 0, 0, 0), (0, 1, 1, 0, 1), (1, 1, 1, 1, 1)]
    for k in range(1, 6):
        expected = fmean(fmean(any(draw) for draw in combinations(row, k)) for row in rows)
        assert pass_at_k(scored(*rows), k, None, 1) == pytest.approx(expected)
    assert pass_at_k(scored([1] + [0] * 9999), 5000, None, 1) == pytest.approx(0.5)


def test_an_unscored_sample_is_wrong_and_an_unscored_prompt_is_left_out():
    assert pass_at_k(scored((1, None), (None, None)), 1, None, 1) == 0.5
    assert pass_at_k(scored((None, None)), 1, None, 1) is None


def test_the_standard_error_is_over_prompts():
    def reward_stderr(groups):
        return standard_errors(groups)["reward_stderr"]

    assert reward_stderr(scored((0, 0, 0), (1, 1, 0), (1, 1, 1))) == pytest.approx(stdev([0, 2 / 3, 1]) / math.sqrt(3))
    assert reward_stderr(scored((0,) * 50, (1,) * 50)) == reward_stderr(scored((0,), (1,))) == pytest.approx(0.5)
    assert reward_stderr(scored((0, 1), (None, None))) is None


def test_the_results_follow_from_the_samples(evaluate, caplog):
    caplog.set_level("INFO")
    folder = evaluate(pass_at=[4, 1], reward_funcs=[even, tiny.spread_reward], reward_weights=[2, 1], write_report=True)
    samples = samples_in(folder)
    by_row = [[sample for sample in samples if sample["row"] == row] for row in range(6)]
    means = [fmean(sample["reward"] for sample in row) for row in by_row]
    results = results_in(folder)
    assert [len(row) for row in by_row] == [4] * 6
    assert results["reward"] == pytest.approx(fmean(means))
    assert results["reward_stderr"] == pytest.approx(stdev(means) / math.sqrt(6))
    assert 0 < results["pass@1"] == pytest.approx(results["rewards/even/mean"])
    assert results["pass@4"] == pytest.approx(fmean(any(x["rewards"]["even"] for x in row) for row in by_row))
    assert (results["rows"], results["unscored_rows"], results["rewards/even/failures"]) == (6, 0, 0)

    expected = {"completions.jsonl", "config.yaml", "evaluation_state.json", "metrics.jsonl", "results.json"}
    assert {path.name for path in folder.glob("[!.]*")} == expected | {"report.html"}
    figure = f"{results['reward']:.4g} ± {results['reward_stderr']:.2g}"
    page = (folder / "report.html").read_text()
    assert [figure in text and "pass@4" in text for text in (page, caplog.text)] == [True, True]
    assert "learning_rate" not in page
    assert "Rollout: torch, with continuous batching" in caplog.text


@pytest.mark.parametrize(("judge", "threshold"), [("spread_reward", 0.5), ("reward", 1.25)])
def test_another_reward_or_the_sum_can_judge(evaluate, judge, threshold):
    folder = evaluate(reward_funcs=[even, tiny.spread_reward], pass_reward=judge, pass_threshold=threshold)
    scores = [(sample["rewards"] | {"reward": sample["reward"]})[judge] for sample in samples_in(folder)]
    assert 0 < results_in(folder)["pass@1"] == pytest.approx(fmean(score >= threshold for score in scores))


def test_rows_without_a_score_are_counted_and_undefined_figures_are_null(evaluate):
    def some(answer):
        return [1 if gold == 0 else None for gold in answer]

    results = results_in(evaluate(reward_funcs=[some]))
    assert [results[name] for name in ("reward", "reward_stderr", "pass@1", "unscored_rows")] == [1, None, 1, 5]


def test_temperature_0_is_greedy(evaluate, model_dir):
    samples = samples_in(evaluate(temperature=0, num_generations=1))
    model = AutoModelForCausalLM.from_pretrained(model_dir)
    assert len(samples) == 6
    for sample in samples:
        prompt = sample["prompt_ids"]
        decoded = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=8)
        assert sample["completion_ids"] == decoded[0, len(prompt) :].tolist()


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_checkpoints_and_final_models_give_what_training_measured(run, evaluate, model_dir, tmp_path, lora):
    shared = {"reward_funcs": [even], "eval_fraction": 0.5, "seed": 3, "pass_at": [1, 2], **SAMPLING}
    steps = {"max_steps": 2, "save_steps": 1, "eval_steps": 1, "use_peft": lora, "metric_for_best_model": "pass@2"}
    trained = run(GRPO(), model=model_dir, **shared, **steps)
    during = [plain.without_timings(row) for row in trained.metrics if "eval_reward" in row]
    assert {"eval_pass@2", "eval_reward_stderr"} < during[0].keys()
    assert during[0]["eval_completions/mean_length"] != during[1]["eval_completions/mean_length"]

    for row, model in zip(during, [model_dir, trained.output_dir / "checkpoint-1", trained.output_dir], strict=True):
        folder = evaluate(f"at{row.pop('step')}", model, **shared)
        assert {f"eval_{name}": value for name, value in results_in(folder).items()} == row | {"eval_dropped_rows": 0}


@pytest.mark.parametrize("name", ["lora", "reused_samples"])
def test_a_released_checkpoint_gives_what_its_export_does(evaluate, tmp_path, monkeypatch, name):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "scratch"))
    unfinished_run = HERE / "stored/format_1" / name / "run"
    with users_folder(tmp_path):
        export(unfinished_run, tmp_path / "exported")
        assert samples_in(evaluate("a", unfinished_run)) == samples_in(evaluate("b", tmp_path / "exported"))
    assert list((tmp_path / "scratch").glob("policy-zoo-*")) == []


@pytest.fixture(scope="module")
def checkpoints(model_dir, tmp_path_factory):
    """Without LoRA, and with it."""
    folders = [tmp_path_factory.mktemp("trained") for _ in range(2)]
    settings = {"max_steps": 1, "save_steps": 1, "learning_rate": 0.05, "write_report": False, "use_cpu": True}
    for lora, folder in enumerate(folders):
        train(DPO(), model=model_dir, dataset=tiny.PAIRS, output_dir=folder, use_peft=bool(lora), **settings)
    return [folder / "checkpoint-1" for folder in folders]


def test_changes_to_the_config_hold_for_a_checkpoint_too(evaluate, checkpoints):
    settings = {"model_init_kwargs": {"max_position_embeddings": 32}, "max_completion_length": 40}
    samples = samples_in(evaluate("a", checkpoints[0], **settings))
    assert max(len(sample["prompt_ids"] + sample["completion_ids"]) for sample in samples) == 32


@pytest.mark.parametrize(("sharding", "lora"), [("fsdp2", False), ("fsdp2", True), ("zero2", False), ("zero3", True)])
def test_any_layout_gives_the_same_with_no_optimizer(evaluate, two_ranks, checkpoints, tmp_path, sharding, lora):
    model = checkpoints[lora]
    settings = settings_for(model, tmp_path / "ranks", sharding=sharding, eval_chunk_size=5)
    if sharding.startswith("zero"):
        settings["deepspeed"] = deepspeed_json(tmp_path, int(sharding[-1]))

    def work():
        seen = []
        close = Sharder.close

        def look(self):
            trainable = any(weight.requires_grad for weight in self.policy.module.parameters())
            seen.append((hasattr(self, "optimizer"), trainable, share_held(self.policy) < 0.6))
            close(self)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Sharder, "close", look)
            train(Evaluate(), **settings)
        return seen

    assert two_ranks(work) == [[(False, False, sharding != "zero2")]] * 2
    alone = evaluate(model=model)
    assert tokens_in(tmp_path / "ranks") == tokens_in(alone)
    assert results_in(tmp_path / "ranks") == results_in(alone)


class Judge:
    """Logs a metric, gives one row no score, and calls `trouble` when it comes to the last row."""

    __name__ = "judge"

    def __init__(self, trouble=lambda: None):
        self.trouble = trouble
        self.golds = set()

    def __call__(self, completion_ids, answer, log_metric):
        self.golds.update(answer)
        if 10 in answer:
            self.trouble()
        log_metric("gold", fmean(answer))
        return [None if gold == 2 else score for gold, score in zip(answer, even(completion_ids), strict=True)]


def interrupt(evaluate, **overrides):
    judge = Judge(lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt) as stopped:
        evaluate(reward_funcs=[judge], eval_chunk_size=2, prompts_per_step=1, **overrides)
    return stopped.value.resume_from


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0, "num_generations": 1}], ids=["sampled", "greedy"])
def test_an_interrupted_evaluation_goes_on_exactly(evaluate, sampling):
    settings = {"eval_chunk_size": 2, "prompts_per_step": 1, "dataset": [*tiny.QUESTIONS, *tiny.QUESTIONS[3:5]]}
    folder = interrupt(evaluate, dataset=settings["dataset"], **sampling)
    assert not (folder / "results.json").exists()
    with (folder / "completions.jsonl").open("a") as log:
        log.write(json.dumps(samples_in(folder)[0]) + '\n{"step": 0, "cut sh')  # as after a kill in mid-chunk

    judge = Judge()
    evaluate(reward_funcs=[judge], resume_from_checkpoint=True, **settings, **sampling)
    unbroken = evaluate("unbroken", reward_funcs=[Judge()], **settings, **sampling)
    assert not judge.golds & {0, 2, 4}
    assert samples_in(folder) == samples_in(unbroken)
    assert results_in(folder) == results_in(unbroken)
    assert results_in(folder)["unscored_rows"] == 1


def test_named_sets_are_evaluated_and_resumed_as_each_would_be_alone(evaluate, jsonl):
    sets = {
        "low": str(jsonl(tiny.QUESTIONS[:3], "low.jsonl")),
        "high": str(jsonl(tiny.QUESTIONS[3:] * 2, "high.jsonl")),
    }
    settings = {"dataset": None, "eval_dataset": sets, "write_report": True}
    folder = interrupt(evaluate, **settings)
    assert read_config(str(folder / "config.yaml"), Evaluate).values["dataset_name"] == sets
    judge = Judge()
    evaluate(reward_funcs=[judge], eval_chunk_size=2, prompts_per_step=1, resume_from_checkpoint=True, **settings)
    assert min(judge.golds) == 6

    expected = {}
    for name, path in sets.items():
        alone = results_in(evaluate(name, reward_funcs=[Judge()], eval_chunk_size=2, prompts_per_step=1, dataset=path))
        expected |= {f"{name}_{metric}": value for metric, value in alone.items()}
    assert {name: x for name, x in results_in(folder).items() if "runtime" not in name} == expected
    assert [sample["set"] for sample in samples_in(folder)] == ["low"] * 12 + ["high"] * 24
    assert "pass@1 on high" in (folder / "report.html").read_text()


def test_a_finished_evaluation_gives_another_k_without_sampling(evaluate):
    folder = evaluate(reward_funcs=[Judge()])
    judge = Judge()
    evaluate(reward_funcs=[judge], resume_from_checkpoint=folder, pass_at=[3])
    assert judge.golds == set()
    assert results_in(folder) == results_in(evaluate("direct", reward_funcs=[Judge()], pass_at=[3]))
    assert len(plain.read_lines(folder / "metrics.jsonl")) == 1


def test_a_resume_that_would_mix_two_evaluations_is_refused(evaluate, saved_model):
    folder = evaluate()
    before = (folder / "results.json").read_text()
    changes = {
        "--seed was 42": {"seed": 1},
        "--reward_funcs was": {"reward_funcs": [tiny.spread_reward]},
        "--temperature was": {"temperature": 0.5},
        "the rows": {"dataset": tiny.QUESTIONS[::-1]},
        "weights have changed": {"model": saved_model(seed=1)},
    }
    for message, change in changes.items():
        with pytest.raises(UserError, match=message):
            evaluate(resume_from_checkpoint=True, **change)
    os.truncate(folder / "completions.jsonl", 100)
    with pytest.raises(UserError, match="cut short"):
        evaluate(resume_from_checkpoint=True)
    assert (folder / "results.json").read_text() == before


def test_it_replaces_only_an_evaluation_and_only_if_asked(evaluate, run, model_dir, tmp_path):
    shutil.copytree(model_dir, tmp_path / "model")
    shutil.copytree(Path(__file__).parents[1] / "checkpoints/format_1/run", tmp_path / "unfinished")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/results.json").write_text("mine")
    for name in ("model", "unfinished", "unfinished/checkpoint-2", "mine"):
        files = sorted((tmp_path / name).iterdir())
        with pytest.raises(UserError, match="never replaces"):
            evaluate(name, overwrite_output_dir=True)
        assert sorted((tmp_path / name).iterdir()) == files

    folder = evaluate()
    with pytest.raises(UserError, match="holds an earlier evaluation"):
        evaluate()
    assert len(samples_in(evaluate(overwrite_output_dir=True, num_generations=2))) == 12
    with pytest.raises(UserError, match="holds an earlier run"):
        run(DPO(), output_dir=folder)
    run(DPO(), output_dir=folder, overwrite_output_dir=True)
    assert not (folder / "results.json").exists()


def test_it_reads_the_test_split_and_says_so(evaluate, jsonl, tmp_path, caplog):
    caplog.set_level("INFO")
    (tmp_path / "data").mkdir()
    jsonl(tiny.QUESTIONS[:4], "data/train.jsonl")
    with pytest.raises(UserError, match="no 'test' split"):
        evaluate(dataset=tmp_path / "data")
    jsonl(tiny.QUESTIONS[4:], "data/test.jsonl")
    assert results_in(evaluate("a", dataset=tmp_path / "data"))["rows"] == 2
    assert "Evaluating on the test split of --dataset: 2 rows" in caplog.text
    assert results_in(evaluate("b", dataset=tmp_path / "data", dataset_test_split="train"))["rows"] == 4
    assert results_in(evaluate("c", eval_dataset=tiny.QUESTIONS[:3]))["rows"] == 3
    mixture = [{"path": str(tmp_path / "data"), "split": "test"}, {"path": str(jsonl(tiny.QUESTIONS[:3]))}]
    assert results_in(evaluate("d", dataset=None, datasets=mixture))["rows"] == 5
    assert results_in(evaluate("e", test_split_size=2))["rows"] == 2
    assert "train on" not in caplog.text


def test_check_loads_no_weights_and_writes_nothing(evaluate, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Sharder, "frozen", None)
    monkeypatch.setattr("algos.setup.checkpoint_as_model.export_checkpoint", None)
    evaluate(model=Path(__file__).parents[1] / "checkpoints/format_1/run/checkpoint-2", check=True)
    printed = capsys.readouterr().out
    assert "which has no splits: 6 rows" in printed
    assert [word for word in ("optimizer", "gradient", "train") if word in printed] == []
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"pass_at": [1, 5]}, "needs at least 5 samples.*raise --num_generations"),
        ({"pass_at": [2], "temperature": 0}, "--temperature above 0"),
        ({"pass_reward": "odd"}, "must be one of even"),
        ({"lora_r": 4}, "give its folder as --model"),
        ({"push_to_hub": True}, "makes no model"),
        ({"dataset_train_split": "validation"}, "Give --dataset_test_split validation"),
        ({"resume_from_checkpoint": "checkpoint-2"}, "give it as --model"),
        ({"reward_funcs": []}, "needs --reward_funcs"),
    ],
)
def test_bad_flags_are_refused(evaluate, flags, message):
    with pytest.raises(UserError, match=message):
        evaluate(**flags)


def test_a_reward_model_scores_and_cannot_be_evaluated(evaluate, run, model_dir):
    folder = run(RewardModel(), model=model_dir, use_peft=True, save_steps=1, learning_rate=0.01).output_dir
    assert "pipeline_tag: text-classification" in (folder / "README.md").read_text()
    assert results_in(evaluate(reward_funcs=[str(folder)]))["reward_stderr"] > 0
    for model in (folder, folder / "checkpoint-1"):
        with pytest.raises(UserError, match="give it as --reward_funcs"):
            evaluate("refused", model)


def test_distillation_has_pass_at_k_only_with_a_reward(run, model_dir):
    distill = Distill(teacher_model_name_or_path=str(model_dir), pass_at=[1], max_completion_length=4)
    settings = {"dataset": tiny.QUESTIONS, "eval_fraction": 0.5}
    assert {"eval_pass@1", "eval_loss"} < run(distill, reward_funcs=[even], **settings).metrics[-1].keys()
    with pytest.raises(UserError, match="--pass_at needs a reward"):
        run(distill, **settings)
    assert "eval_unscored_rows" not in run(distill, pass_at=None, **settings).metrics[-1]


def test_training_flags_are_named_and_change_nothing(evaluate):
    with pytest.warns(UserWarning, match="ignores --max_steps, --learning_rate, --eval_steps"):
        folder = evaluate(learning_rate=0.1, max_steps=1, eval_steps=2)
    assert results_in(folder)["rows"] == 6


def test_a_model_object_is_left_as_it_was_and_callbacks_are_called(model_dir, tokenizer, tmp_path):
    seen = []

    class Look(Callback):
        def on_evaluate(self, metrics):
            seen.append(metrics)

    model = tiny.make_model()
    result = train(Evaluate(), callbacks=[Look()], **settings_for(model, tmp_path / "run", tokenizer=tokenizer))
    assert seen == result.metrics
    assert seen[0]["eval_reward"] == results_in(result.output_dir)["reward"]
    assert all(weight.requires_grad for weight in model.parameters())


def test_the_pass_flags_may_change_when_training_resumes(run, model_dir, tmp_path):
    settings = {"model": model_dir, "output_dir": tmp_path / "run", "save_steps": 1, "eval_fraction": 0.5}
    run(GRPO(), **settings)
    changed = GRPO(pass_at=[2], pass_threshold=0.5, pass_reward="reward")
    assert run(changed, max_steps=2, resume_from_checkpoint=True, **settings).metrics[-1]["eval_pass@2"] > 0
    run(changed, eval_fraction=0.5, metric_for_best_model="eval_pass@2", check=True)
    with pytest.raises(UserError, match="must be one of"):
        run(changed, eval_fraction=0.5, metric_for_best_model="eval_pass@3", check=True)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_an_engine_with_its_own_weights_gets_those_of_the_frozen_model(evaluate, checkpoints, lora):
    greedy = {"model": checkpoints[lora], "temperature": 0, "num_generations": 1, "offload_frozen_models": True}
    copied = evaluate("copied", rollout=ENGINE, **greedy)
    assert tokens_in(copied) == tokens_in(evaluate(**greedy))


def test_rows_that_are_dropped_or_not_judged_are_counted(evaluate, caplog):
    def only_some(completions, answer):
        return [None if gold < 4 else 0.0 for gold in answer]

    rows = [*tiny.QUESTIONS[:4], {"prompt": "long " * 50, "answer": 0}]
    rewards = [only_some, tiny.spread_reward]
    results = results_in(evaluate(dataset=None, eval_dataset=rows, reward_funcs=rewards, max_prompt_length=60))
    assert (results["rows"], results["dropped_rows"], results["judged_rows"], results["pass@1"]) == (4, 1, 2, 0)
    assert "and 1 more were dropped" in caplog.text
    assert "only 2 rows, as it scored no others" in caplog.text
    assert "No sample counts as right" not in caplog.text  # no threshold would tell the judge's scores apart
