"""Several data sets in one run."""

import json
import logging
from collections import Counter

import pytest
import yaml
from datasets import Dataset

from algos import DPO, GRPO, UserError
from algos.config.command_line import parse
from algos.data.options import DataOptions
from algos.data.sources import DatasetReader
from algos.data.splits import load_splits
from rewards import Scorer
from rollout import Encoder
from tests import tiny


def questions(letter, count):
    return [{"prompt": f"{letter}{number}", "answer": number} for number in range(count)]


@pytest.fixture
def load(tokenizer):
    """The prompts to train on, and the held-out ones."""

    def load(datasets, seed=0, **flags):
        options = DataOptions(datasets=datasets, **flags)
        arguments = (GRPO(max_completion_length=8), options, Encoder(tokenizer), Scorer([]), tiny.make_config())
        data = load_splits(*arguments, needs_eval_split=False, seed=seed)
        return [row.prompt for row in data.train], [row.prompt for row in data.held_out]

    return load


@pytest.mark.parametrize("fractions", [(None, None, None), (0.5, 0.3, 0.2), (1, 7, 0), (3, 3, 1)], ids=str)
def test_a_mixture_has_the_rows_that_trls_has(load, tmp_path, jsonl, monkeypatch, fractions):
    trl = pytest.importorskip("trl")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    (tmp_path / "set/part").mkdir(parents=True)
    jsonl(questions("a", 5), "a-1.jsonl")
    jsonl(questions("A", 6), "a-2.jsonl")
    jsonl(questions("b", 17), "set/part/test.jsonl")
    jsonl(questions("x", 2), "set/part/train.jsonl")
    entries = [
        {"path": "json", "data_files": f"{tmp_path}/a-*.jsonl"},
        {"path": f"{tmp_path}/set", "data_dir": "part", "split": "test"},
        {"path": "json", "data_files": {"extra": str(jsonl(questions("c", 9)))}, "split": "extra"},
    ]
    entries = [
        entry | {"fraction": share, "columns": ["prompt"]} for entry, share in zip(entries, fractions, strict=True)
    ]
    theirs = trl.get_dataset(trl.DatasetMixtureConfig(datasets=list(entries)))["train"]
    assert load(entries) == (list(theirs["prompt"]), [])


def test_files_are_chosen_in_a_hub_repository_too(tmp_path, jsonl, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "repository/part").mkdir(parents=True)  # `datasets` treats a folder as it does a repository
    jsonl(questions("a", 2), "repository/part/a.jsonl")
    jsonl(questions("b", 2), "repository/part/b.jsonl")
    rows = DatasetReader("train", data_dir="part", data_files=["b.*"]).hub(str(tmp_path / "repository"))
    assert [row.columns for row in rows] == questions("b", 2)


def test_a_weight_repeats_rows_or_takes_a_sample_that_follows_from_the_seed(load):
    entries = [
        {"path": questions("a", 4), "weight": 2.5},
        {"path": questions("b", 40), "weight": 0.25},
        questions("c", 3),
    ]
    train, _ = load(entries)
    assert Counter(prompt[0] for prompt in train) == {"a": 10, "b": 10, "c": 3}
    assert sorted(Counter(prompt for prompt in train if prompt[0] == "a").values()) == [2, 2, 3, 3]
    assert len({prompt for prompt in train if prompt[0] == "b"}) == 10
    assert train == load(entries)[0] != load(entries, seed=1)[0]


@pytest.mark.parametrize(
    ("flags", "count"), [({"eval_fraction": 0.25}, 5), ({"test_split_size": 0.21}, 5), ({"test_split_size": 3}, 3)]
)
def test_a_repeated_prompt_is_held_out_once_and_never_trained_on(load, flags, count):
    train, held_out = load([{"path": questions("a", 10), "weight": 3}, questions("b", 10)], **flags)
    assert len(held_out) == len(set(held_out)) == count
    assert len(set(train)) == 20 - count
    assert not set(train) & set(held_out)


def test_a_prompt_that_two_sources_have_stays_on_one_side(load):
    other_layout = [{"question": row["prompt"]} for row in questions("a", 10)]
    train, held_out = load([questions("a", 10), other_layout], test_split_size=0.3)
    assert (len(train), len(held_out)) == (14, 6)
    assert not set(train) & set(held_out)


def test_each_source_has_its_own_layout_and_rewards_get_every_column(run, tmp_path, caplog):
    (tmp_path / "table.csv").write_text("Question,solution,note\nOne?,1,x\n")
    seen = []

    def spy(prompts, answer, solution, note, **others):
        seen.extend(zip(prompts, answer, solution, note, strict=True))
        assert "secret" not in others
        return [0.0] * len(prompts)

    entries = [
        {"path": tmp_path / "table.csv"},
        {"path": Dataset.from_list([{"prompt": "Two?", "answer": "2", "secret": 0}]), "columns": ["prompt", "answer"]},
        {"path": iter([{"ask": "Three?", "gold": "3"}]), "prompt_column": "ask", "answer_column": "gold"},
    ]
    with caplog.at_level(logging.INFO, "policy_zoo"):
        run(GRPO(num_generations=2), dataset=None, datasets=entries, reward_funcs=[spy])
    assert seen[::2] == [("One?", None, "1", "x"), ("Two?", "2", None, None), ("Three?", "3", None, None)]
    assert "From data set 3: 1 rows to train on (33.3%), 0 held out." in caplog.text


def test_a_built_in_reward_finds_each_sources_gold(run, capsys):
    entries = [questions("a", 2), [{"problem": "b", "solution": "5"}]]
    run(GRPO(), dataset=None, datasets=entries, reward_funcs=["exact_match"], check=True)
    assert "on 3 rows: 1 for gold answers" in capsys.readouterr().out


def test_check_says_what_each_source_gives(run, jsonl, capsys):
    path = jsonl(tiny.PAIRS[:4])
    entries = [{"path": path, "weight": 1.5}, tiny.PAIRS[4:], {"path": tiny.PAIRS, "weight": 0}]
    run(DPO(), dataset=None, datasets=entries, check=True)
    printed = capsys.readouterr().out
    assert f"The training data in data set 1 ({path}): 4 rows read, 4 kept." in printed
    assert f"From data set 1 ({path}): 6 rows to train on (75.0%), 0 held out." in printed
    assert "From data set 3: 0 rows to train on" in printed


def test_yaml_json_and_a_runs_own_config_give_the_same_run(model_dir, jsonl, tmp_path):
    first, second = str(jsonl(tiny.PAIRS[:3], "a.jsonl")), str(jsonl(tiny.PAIRS[3:], "b.jsonl"))
    entries = [{"path": first, "weight": 2}, {"path": "json", "data_files": [second], "name": None, "weight": 0.7}]
    (tmp_path / "mix.yaml").write_text(yaml.safe_dump({"datasets": entries, "test_split_size": 1, "streaming": True}))
    (tmp_path / "one.yaml").write_text("dataset_name: absent.jsonl\n")
    commands = {
        "yaml": ["--config", f"{tmp_path}/mix.yaml"],
        "json": ["--config", f"{tmp_path}/one.yaml", "--datasets", json.dumps(entries), "--test_split_size", "1"],
        "again": ["--config", f"{tmp_path}/yaml/config.yaml"],
    }
    flags = f"--model {model_dir} --use_cpu --max_steps 2 --prompts_per_step 3 --write_report false".split()
    with pytest.warns(UserWarning, match="streaming true has no effect"):
        for name, command in commands.items():
            DPO.main([*command, *flags, "--output_dir", str(tmp_path / name)])
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in commands}) == 1
    assert "datasets" not in parse(DPO, [*commands["again"], "--dataset", first])


def test_rows_in_memory_are_not_written_and_a_changed_weight_refuses_a_resume(run, model_dir):
    settings = {"model": model_dir, "tokenizer": None, "dataset": None, "max_steps": 2, "save_steps": 1}
    folder = run(DPO(), datasets=[{"path": tiny.PAIRS, "weight": 2}], **settings).output_dir
    with pytest.raises(UserError, match="datasets was a Python object"):
        parse(DPO, ["--config", str(folder / "config.yaml")])
    with pytest.raises(UserError, match="data set has changed"):
        run(DPO(), datasets=[tiny.PAIRS], resume_from_checkpoint=folder / "checkpoint-1", **settings)


ROWS = questions("a", 3)


@pytest.mark.parametrize(
    ("datasets", "message"),
    [
        ("[{", "not valid JSON"),
        ('[{"path": "a.csv", "path": "b.csv"}]', "key twice"),
        ({"path": "a.csv"}, "must be a list"),
        ([], "--dataset_name is missing"),
        (
            [ROWS, {"path": ROWS, "wieght": 2}],
            "data set 2 of --datasets: there is no key 'wieght'. Did you mean weight",
        ),
        ([{"weight": 2}], "`path` is missing"),
        ([{"path": ROWS, "weight": -1}], "data set 1 of --datasets: weight must be at least 0"),
        ([{"path": ROWS, "weight": 1e9}], "at most 1,000"),
        ([{"path": ROWS, "weight": 0}], "leaves no rows"),
        ([{"path": ROWS, "fraction": 1}, ROWS], "to all of them or to none"),
        ([{"path": ROWS, "fraction": 1, "weight": 2}], "both `fraction` and `weight`"),
        ([{"path": ROWS, "split": "train[2]"}], "Write a slice as"),
        ([{"path": ROWS, "split": "test"}], "In data set 1: There is no 'test' split"),
        ([ROWS, "absent.jsonl"], r"In data set 2 \(absent.jsonl\): There is no file"),
        ([{"path": "csv", "data_files": "absent-*.csv"}], r"In data set 1 \(csv, absent-\*.csv\): No file matches"),
        ([{"path": "csv"}], "'csv' names a format"),
        ([{"path": "csv", "data_files": 3}], "`data_files` must be a file"),
        ([{"path": ROWS, "columns": ["prompt", "gold"]}], "In data set 1: There is no column 'gold'"),
        ([ROWS, []], "In data set 2: The training data has no rows"),
        ([ROWS, [{"prompt": "a"}, {"prompt": ""}]], r"(?s)In data set 2: 1 of 2 training rows.*data set 2, row 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_mixture_is_refused_with_its_source(load, datasets, message):
    with pytest.raises(UserError, match=message):
        load(datasets)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"test_split_size": 1.5}, "below 1 or a whole number"),
        ({"test_split_size": 6}, "leaves none to train on"),
        ({"test_split_size": 0.1, "eval_fraction": 0.1}, "both say what to evaluate on"),
        ({"eval_steps": 1}, "a mixture has no test split"),
    ],
)
def test_an_unclear_evaluation_is_refused(run, flags, message):
    with pytest.raises(UserError, match=message):
        run(DPO(), dataset=None, datasets=[tiny.PAIRS], check=True, **flags)
