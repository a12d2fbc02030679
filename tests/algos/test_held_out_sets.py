"""Named held-out sets, the evaluation's own temperature, and the samples that an evaluation saves."""

import json
from statistics import fmean, stdev

import pytest
import torch
import yaml
from datasets import Dataset, DatasetDict

from algos import DPO, GRPO, Distill, UserError
from algos.data.options import DataOptions
from algos.outputs.held_out_sets import split_by_set
from tests import plain, tiny
from tests.sharding.layouts import job

EASY = tiny.QUESTIONS[:2]
HARD = tiny.QUESTIONS[2:]


def evaluations(result):
    return [row for row in result.metrics if "eval_runtime" in row]


def saved(result, name="eval_completions.jsonl"):
    return plain.read_lines(result.output_dir / name)


def parsed(value):
    return DataOptions(dataset_name="a", eval_dataset=value).eval_dataset


def test_each_set_gets_the_metrics_that_it_would_get_alone(run, caplog):
    sets = {"math": EASY, "math_hard": Dataset.from_list(HARD)}
    together = evaluations(run(GRPO(num_generations=2), eval_dataset=sets))
    assert "Evaluation on math_hard at step 1: reward" in caplog.text
    for name, rows in sets.items():
        alone = evaluations(run(GRPO(num_generations=2), eval_dataset=rows))
        assert [row[f"eval_{name}_reward"] for row in together] == [row["eval_reward"] for row in alone]
        assert plain.without_timings(split_by_set(together[1])[name]) == plain.without_timings(alone[1])


def test_two_ranks_save_the_samples_of_one(two_ranks, model_dir, tmp_path):
    settings = {"eval_dataset": {"one": EASY[:1], "hard": HARD}, "max_steps": 1}
    two_ranks(job(GRPO(eval_temperature=0), model_dir, tmp_path / "ranks", sharding="fsdp2", **settings))
    job(GRPO(eval_temperature=0), model_dir, tmp_path / "alone", **settings)()
    for name in ("eval_completions.jsonl", "eval_scores.jsonl"):
        assert plain.read_lines(tmp_path / "ranks" / name) == plain.read_lines(tmp_path / "alone" / name) != []


def test_a_metric_that_ends_in_runtime_is_no_set():
    line = {"step": 1, "eval_reward": 1, "eval_judge_runtime": 2, "eval_runtime": 3}
    assert split_by_set(line) == {"": line}
    of_a_set = {"eval_rows": 4, "eval_judge_runtime": 2, "eval_judge_calls": 8, "eval_runtime": 3}
    line = {name.replace("eval_", "eval_a_"): value for name, value in of_a_set.items()}
    assert split_by_set({"step": 1, **line, "eval_runtime": 3}) == {"a": {"step": 1, **of_a_set}}


def test_the_best_model_goes_by_one_sets_metric(run):
    flipped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in tiny.PAIRS]
    settings = {"eval_dataset": {"same": tiny.PAIRS, "flipped": flipped}, "max_steps": 3, "eval_steps": 1}
    settings |= {"learning_rate": 0.01, "load_best_model_at_end": True}
    for name, step in (("same_loss", 3), ("eval_flipped_loss", 1)):
        found = run(DPO(precompute_ref_log_probs=True), metric_for_best_model=name, **settings)
        assert f"for {step} steps" in (found.output_dir / "README.md").read_text()
    run(DPO(), metric_for_best_model="same_loss", check=True, **settings)
    with pytest.raises(UserError, match=r"must be one of: .*eval_flipped_loss"):
        run(DPO(), metric_for_best_model="loss", check=True, **settings)


def test_the_forms_of_several_sets(tmp_path, monkeypatch):
    expected = {"easy": "a.jsonl", "hard": "b=c.jsonl"}
    for value in (expected, json.dumps(expected), [json.dumps(expected)], ["easy=a.jsonl", "hard=b=c.jsonl"]):
        assert parsed(value) == expected
    assert parsed('{"test": {"path": "a/b", "split": "dev"}}') == {"test": {"path": "a/b", "split": "dev"}}
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lang=en").mkdir()
    assert [parsed(["lang=en"]), parsed("lang=fr"), parsed("data/a=b")] == ["lang=en", {"lang": "fr"}, "data/a=b"]


def test_a_dict_of_splits_is_still_one_source(run):
    rows = Dataset.from_list(tiny.PAIRS)
    assert "eval_loss" in run(DPO(), eval_dataset={"train": rows, "test": rows}).metrics[0]
    for splits in (DatasetDict(validation=rows, test=rows), {"validation": rows, "test": tiny.PAIRS}):
        with pytest.warns(UserWarning, match="Only the test split"):
            assert parsed(splits) is splits
    sliced = run(DPO(), eval_dataset=DatasetDict(train=rows, test=rows), dataset_test_split="test[:2]")
    assert sliced.metrics[0]["eval_rows"] == 2


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({}, "names no set"),
        ({"a b": "x"}, "cannot be called 'a b'"),
        ({"a": None}, "a has no data"),
        ({"a": {"path": "x", "spilt": "y"}}, "has the key 'spilt'"),
        (["a=x", "y"], "'y' has none"),
        (["a=x", "a=y"], "two sets called a"),
        ('{"a": "x", "a": "y"}', "two sets called a"),
        ('{"a": x}', "not valid JSON"),
    ],
)
def test_a_bad_form_is_refused(value, message):
    with pytest.raises(UserError, match=message):
        parsed(value)


def test_a_fault_in_the_data_names_its_set(run):
    with pytest.raises(UserError, match="In the held-out set second: 1 of 1 evaluation rows are bad"):
        run(GRPO(), eval_dataset={"first": EASY, "second": [{"prompt": ""}]})


def test_the_config_keeps_the_sets_and_a_set_may_name_its_split(run, jsonl, tmp_path):
    (tmp_path / "data").mkdir()
    jsonl(tiny.PAIRS[:1], "data/test.jsonl")
    jsonl(tiny.PAIRS[1:], "data/validation.jsonl")
    sets = {"test": str(tmp_path / "data"), "dev": {"path": str(tmp_path / "data"), "split": "validation"}}
    found = run(DPO(), eval_dataset=sets)
    assert yaml.safe_load((found.output_dir / "config.yaml").read_text())["eval_dataset"] == sets
    alone = run(DPO(), eval_dataset=tiny.PAIRS[1:])
    assert found.metrics[-1]["eval_dev_loss"] == alone.metrics[-1]["eval_loss"] != found.metrics[-1]["eval_test_loss"]


def test_at_temperature_0_an_evaluation_is_greedy_and_training_is_not(run):
    found = run(GRPO(num_generations=2, eval_temperature=0), eval_dataset=HARD)
    before = [row for row in saved(found) if row["step"] == 0]
    assert [row["row"] for row in before] == [0, 1, 2, 3]
    model = tiny.make_model()
    for row in before:
        logits = model(torch.tensor([row["prompt_ids"] + row["completion_ids"]])).logits[0]
        assert logits[len(row["prompt_ids"]) - 1 : -1].argmax(-1).tolist() == row["completion_ids"]
    assert found.metrics[0]["eval_reward"] == pytest.approx(fmean(row["reward"] for row in before))
    assert found.weights.equal(run(GRPO(num_generations=2)).weights)
    with pytest.raises(UserError, match="--eval_temperature above 0"):
        GRPO(eval_temperature=0, pass_at=[2])


def test_an_evaluation_samples_at_its_own_temperature(run):
    def first_samples(**flags):
        found = run(GRPO(num_generations=2, **flags), eval_dataset=EASY)
        return [row["completion_ids"] for row in saved(found) if row["step"] == 0]

    assert first_samples(eval_temperature=0.3) == first_samples(temperature=0.3) != first_samples()


@pytest.mark.parametrize("temperature", [None, 0.7, 0.3, 0])
def test_log_probs_at_two_temperatures_are_not_compared(run, model_dir, temperature):
    algorithm = Distill(teacher_model_name_or_path=str(model_dir), temperature=0.7, eval_temperature=temperature)
    before, step, _ = run(algorithm, dataset=HARD, eval_dataset=EASY, max_completion_length=4).metrics
    difference = "sampling/sampling_logp_difference/max"
    assert step[difference] < 1e-3
    if temperature in (None, 0.7):
        assert before[f"eval_{difference}"] < 1e-3
    else:
        assert [name for name in before if "sampling/" in name] == []


def test_every_logged_sample_has_its_rows_id_and_gold(run, jsonl):
    held_out = [row | {"id": "", "UID": f"q{index}"} for index, row in enumerate(HARD)]
    path = jsonl(tiny.QUESTIONS)
    found = run(GRPO(num_generations=2), dataset=path, eval_dataset=held_out, write_report=True)
    for name in ("completions.jsonl", "final_completions.jsonl"):
        expected = [(f"{path}, line {index + 1}", 2 * index) for index in range(3)]
        assert [(row["id"], row["gold"]) for row in saved(found, name)[::2]] == expected
    samples = saved(found)
    assert [(row["step"], row["id"], row["gold"]) for row in samples[::2]] == [
        (step, row["UID"], row["answer"]) for step in (0, 1) for row in held_out
    ]
    means = [fmean(row["reward"] for row in samples[start : start + 2]) for start in range(0, 8, 2)]
    assert found.metrics[0]["eval_rewards/spread_reward/stderr"] == pytest.approx(stdev(means) / 2)


def test_a_resume_leaves_a_users_file_with_a_logs_name(run, tmp_path):
    settings = {"output_dir": tmp_path / "run", "resume_from_checkpoint": True, "save_steps": 1}
    run(DPO(), **settings)
    own = tmp_path / "run/eval_completions.jsonl"
    own.write_text('{"step": 1, "text": "mine"}\n')
    run(DPO(), max_steps=2, **settings)
    assert own.read_text() == '{"step": 1, "text": "mine"}\n'


def test_a_resume_saves_each_evaluation_once(run, tmp_path):
    settings = {"eval_dataset": {"easy": EASY, "hard": HARD}, "eval_steps": 1, "max_steps": 2, "learning_rate": 0.01}
    calls = []

    def spread_reward(completion_ids, trainer_state, answer):
        if trainer_state.global_step == 1 and max(answer) == 8 and not calls:
            calls.append(1)
            raise KeyboardInterrupt  # after the first set's samples are written
        return tiny.spread_reward(completion_ids)

    settings |= {"reward_funcs": [spread_reward], "write_report": True, "save_steps": 2}
    with pytest.raises(KeyboardInterrupt):
        run(GRPO(num_generations=2), output_dir=tmp_path / "run", **settings)
    assert plain.read_lines(tmp_path / "run/eval_scores.jsonl")[-1]["step"] == 1
    for _ in range(2):  # the second time, the run has already finished
        resumed = run(GRPO(num_generations=2), output_dir=tmp_path / "run", resume_from_checkpoint=True, **settings)
    unbroken = run(GRPO(num_generations=2), **settings)
    for name in ("eval_completions.jsonl", "eval_scores.jsonl", "final_completions.jsonl"):
        assert saved(resumed, name) == saved(unbroken, name)
