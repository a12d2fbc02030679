"""Slices of splits, and the mixtures of open-r1 and the alignment handbook. `datasets` gives the expected rows."""

import itertools
import logging

import pytest
import yaml
from datasets import Dataset, DatasetDict, concatenate_datasets, load_dataset

from algos import DPO, GRPO, KTO, UserError
from algos.data.options import DataOptions
from algos.data.recipe_mixtures import translate_mixture
from algos.data.sources import DatasetReader
from algos.data.splits import load_splits
from algos.setup.evaluation_settings import choose_rows
from rewards import Scorer
from rollout import Encoder
from tests import tiny


def questions(letter, count):
    return [{"prompt": f"{letter}{number}", "answer": number} for number in range(count)]


def prompts(dataset):
    return list(dataset["prompt"])


@pytest.fixture
def repository(tmp_path, jsonl, monkeypatch):
    """Writes a folder with a file for each split, which `datasets` reads as it does a Hub repository."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)

    def write(name, **splits):
        (tmp_path / name / "data").mkdir(parents=True)
        for split, rows in splits.items():
            jsonl(rows, f"{name}/data/{split}-00000-of-00001.jsonl")
        return str(tmp_path / name)

    return write


@pytest.fixture
def load(tokenizer):
    """The prompts to train on, and the held-out ones."""

    def load(algorithm=None, evaluates=False, **values):
        options = DataOptions(**translate_mixture(values)[0])
        algorithm = algorithm or GRPO(max_completion_length=8)
        arguments = (algorithm, options, Encoder(tokenizer), Scorer([]), tiny.make_config())
        data = load_splits(*arguments, needs_eval_split=evaluates, seed=123)
        return [row.prompt for row in data.train], [row.prompt for row in data.held_out]

    return load


def test_a_slice_has_the_rows_that_datasets_gives(repository):
    folder = repository("set", train=questions("a", 150), test=questions("b", 7))
    saved = f"{folder}-saved"
    load_dataset(folder).save_to_disk(saved)
    slices = "train[:5%] train[3%:7%] train[-10%:] train[140:900] train[:-148] train[:1_0] test[:50%]+train[-2:]"
    for split in [*slices.split(), "train[:3]+test", "train[10%:12%](pct1_dropremainder)"]:
        reader = DatasetReader(split, unsplit_ok=False)
        expected = prompts(load_dataset(folder, split=split))
        for rows in (reader.read(folder), reader.read(saved), reader.read(load_dataset(folder))):
            assert [row.columns["prompt"] for row in rows] == expected, split


def test_slices_of_one_file_train_and_evaluate(load, jsonl):
    splits = {"dataset_train_split": "train[:75%]", "dataset_test_split": "train[75%:]"}
    loaded = load(dataset_name=jsonl(questions("a", 4)), evaluates=True, **splits)
    assert loaded == (["a0", "a1", "a2"], ["a3"])
    assert load(datasets=[{"path": iter(questions("a", 4)), "split": "train[1:3]"}])[0] == ["a1", "a2"]


def test_a_slice_of_first_rows_reads_no_further():
    class Endless:
        def __iter__(self):
            return ({"prompt": str(number)} for number in itertools.count())

    assert [row.columns["prompt"] for row in DatasetReader("train[1:3]").read(Endless())] == ["1", "2"]


def test_dataset_takes_every_file_with_a_splits_words_and_a_mixture_those_of_its_name(load, jsonl, tmp_path, caplog):
    for name in ("c++", "train_prefs", "train_prefs_more"):
        jsonl([{"prompt": name}], f"{name}.jsonl")
    folder = str(tmp_path)
    assert load(dataset_name=folder, dataset_train_split="c++")[0] == ["c++"]
    assert load(dataset_name=folder, dataset_train_split="train_prefs")[0] == ["train_prefs", "train_prefs_more"]
    assert "also takes train_prefs_more.jsonl" in caplog.text
    assert load(datasets=[{"path": folder, "split": "train_prefs"}])[0] == ["train_prefs"]
    assert load(datasets=[folder])[0] == ["train_prefs", "train_prefs_more"]


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("train[:0.5%]", "whole numbers"),
        ("train[5]", "cannot be read"),
        ("train[:2]+", "cannot be read"),
        ("train[:1%]", "none of the split's 4 rows"),
        ("train[:200%]", "cannot be taken"),
        ("train+test", "no 'test' split"),
        ("validation[:2]", "no 'validation' split"),
    ],
)
def test_a_bad_slice_is_refused(load, jsonl, split, message):
    with pytest.raises(UserError, match=message):
        load(dataset_name=jsonl(questions("a", 4)), dataset_train_split=split)


@pytest.mark.parametrize(("seed", "test_size"), [(None, None), (7, 0.15), (0, 4)])
def test_a_dataset_mixture_has_the_rows_and_the_order_of_the_handbook(load, repository, seed, test_size):
    folder = repository("set", chat_think=questions("a", 23), chat_no_think=questions("b", 30), train=questions("c", 5))
    sources = [
        {"id": folder, "split": "chat_think", "weight": 0.3},
        {"id": folder, "split": "chat_no_think[10:]", "weight": 0.55, "columns": ["prompt"]},
        {"id": folder},
        {"id": folder, "split": "chat_no_think[:3]", "weight": None},
        {"id": folder, "weight": 0.1},
    ]
    parts = []
    for source in sources:
        part = load_dataset(folder, split=source.get("split", "train")).select_columns("prompt")
        if source.get("weight", 1) is not None:
            part = part.shuffle(seed=seed or 0).select(range(int(source.get("weight", 1) * len(part))))
        parts.append(part)
    mixed = concatenate_datasets(parts).shuffle(seed=seed or 0)
    expected = mixed.train_test_split(test_size, seed=seed) if test_size else {"train": mixed, "test": {"prompt": []}}

    mixture = {"datasets": sources, "test_split_size": test_size} | ({} if seed is None else {"seed": seed})
    assert load(dataset_mixture=mixture) == (prompts(expected["train"]), prompts(expected["test"]))


def test_columns_match_a_spreadsheets_header_in_any_case(load, tmp_path):
    (tmp_path / "rows.csv").write_text("PROMPT;Answer;Question\na;1;b\n")
    source = {"id": str(tmp_path / "rows.csv"), "columns": ["prompt", "answer"]}
    assert load(dataset_mixture={"datasets": [source]})[0] == ["a"]


def test_a_dropped_row_moves_no_other_and_a_rows_groups_stay_together(load):
    pairs = [{"prompt": f"p{number}", "chosen": "yes", "rejected": "no"} for number in range(12)]
    expected = Dataset.from_list(pairs).shuffle(seed=3).shuffle(seed=3).train_test_split(3, seed=3)
    pairs[5]["chosen"] = None
    mixture = {"datasets": [{"id": pairs}], "seed": 3, "test_split_size": 3}
    for loaded, side in zip(load(KTO(), dataset_mixture=mixture, skip_bad_rows=True), expected.values(), strict=True):
        assert loaded == [prompt for prompt in prompts(side) if prompt != "p5" for _ in range(2)]


def test_a_repeated_row_is_held_out_once_and_a_shared_prompt_is_reported(load, caplog):
    mixture = {"datasets": [{"id": questions("a", 6), "weight": 3}], "test_split_size": 4}
    train, held_out = load(dataset_mixture=mixture)
    assert sorted(train + 3 * held_out) == sorted(3 * [f"a{number}" for number in range(6)])

    with caplog.at_level(logging.WARNING, "policy_zoo"):
        load(dataset_mixture={"datasets": [{"id": questions("a", 1) * 5}], "test_split_size": 2})
    assert "2 of the 2 held-out rows have a prompt that is trained on too" in caplog.text


def test_a_dataset_mixer_takes_first_rows_and_evaluates_on_whole_test_splits(load, repository, tmp_path):
    first = repository("first", train_prefs=questions("a", 9), test_prefs=questions("x", 3), train=questions("n", 2))
    for split, rows in {"train_prefs": questions("b", 5), "test_prefs": questions("y", 2)}.items():
        Dataset.from_list(rows).save_to_disk(tmp_path / "second/en" / split)
    loaded = load(
        dataset_mixer={first: 0.5, str(tmp_path / "second"): 1.0},
        dataset_splits=["train_prefs", "test_prefs"],
        dataset_configs=[None, "en"],
        evaluates=True,
    )
    expected = Dataset.from_list(questions("a", 4) + questions("b", 5)).shuffle(seed=42)
    assert loaded == (prompts(expected), ["x0", "x1", "x2", "y0", "y1"])


def test_a_dataset_mixer_takes_its_share_of_each_training_split(load, repository):
    folder = repository("set", train=questions("a", 4), train_more=questions("b", 2), test=questions("x", 1))
    splits = ["train", "train_more", "test"]
    train, held_out = load(dataset_mixer={folder: 0.5}, dataset_splits=splits, evaluates=True)
    assert (sorted(train), held_out) == (["a0", "a1", "b0"], ["x0"])


def test_dataset_keeps_the_recipes_splits_that_it_has(load, repository, tmp_path):
    recipe = {"dataset_mixer": {"org/set": 1.0}, "dataset_splits": ["train_prefs", "test_prefs"], "evaluates": True}
    splits = {"train_prefs": questions("a", 1), "train_sft": questions("b", 1), "test_prefs": questions("x", 1)}
    copy = repository("copy", **splits)
    load_dataset(copy).save_to_disk(tmp_path / "saved")
    other = repository("other", train=questions("a", 1), test=questions("x", 1))
    for source in (copy, str(tmp_path / "saved"), splits, other):
        assert load(dataset_name=source, **recipe) == (["a0"], ["x0"])
    assert load(dataset_name=copy, dataset_train_split="train_sft", **recipe)[0] == ["b0"]
    assert load(dataset_name=copy, eval_dataset=other, **recipe) == (["a0"], ["x0"])


def test_messages_call_a_test_split_by_its_own_name(load, repository):
    folder = repository("set", train_sft=questions("a", 1), test_sft=[{"prompt": ""}])
    with pytest.raises(UserError, match=r"In data set 1 \(.*, test_sft\)"):
        load(dataset_mixer={folder: 1}, dataset_splits=["train_sft", "test_sft"], evaluates=True)


def test_an_evaluation_reads_a_mixers_test_split(load, repository):
    folder = repository("set", train=questions("a", 4), test=questions("x", 3))
    options, _ = choose_rows(DataOptions(**translate_mixture({"dataset_mixer": {folder: 0.5}})[0]))
    assert load(datasets=options.datasets, mixture_seed=options.mixture_seed)[0] == ["x0", "x1", "x2"]


def test_dataset_replaces_a_mixture_and_a_file_stands_for_any_split(jsonl, tmp_path):
    file = str(jsonl(questions("a", 4)))
    mixture = {"dataset_mixture": {"datasets": [{"id": "org/set"}], "test_split_size": 2}}
    mixer = {"dataset_mixer": {"org/set": 1.0}, "dataset_splits": ["train_sft", "test_sft"], "eval_strategy": "steps"}

    def flags_of(values, **options):
        return translate_mixture(values, **options)[0]

    assert flags_of(mixture | {"dataset_name": file}) == {"dataset_name": file, "test_split_size": 2}
    assert "test_split_size" not in flags_of(mixture | {"eval_fraction": 0.1})
    assert "dataset_name" not in flags_of(mixture | {"dataset_name": file}, dataset_overrides=False)

    flags, notes = translate_mixture(mixer | {"dataset_name": file})
    assert flags == {"dataset_name": file, "eval_strategy": "no"}
    assert "Give --eval_dataset" in notes[-1]
    for other in ({"eval_dataset": file}, {"dataset_name": str(tmp_path)}, {"dataset_name": DatasetDict()}):
        assert flags_of(mixer | {"dataset_name": file} | other)["eval_strategy"] == "steps"
    on_command_line = flags_of(mixer | {"dataset_mixer": f'{{"{file}": 0.5}}'})
    assert on_command_line["datasets"] == [{"path": file, "split": "train", "head": 0.5}]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"dataset_mixture": [{"id": "a"}]}, "must have a list of `datasets`"),
        ({"dataset_mixture": '{"datasets": '}, "not valid JSON"),
        ({"dataset_mixture": {"datasets": [{"id": "a", "wieght": 1}]}}, "data set 1 .* Did you mean weight"),
        ({"dataset_mixture": {"datasets": [{"config": "a"}]}}, "has no `id`"),
        ({"dataset_mixture": {"datasets": [{"id": "a", "weight": -1}]}}, "of dataset_mixture: weight must be at least"),
        ({"dataset_mixture": {"datasets": [{"id": questions("a", 3), "weight": 0.1}]}}, "rounds down to 0"),
        ({"dataset_mixture": {"datasets": [{"id": questions("a", 3)}], "test_split_size": 3}}, "none to train on"),
        ({"dataset_mixer": {"a": "half"}}, "must map each data set"),
        ({"dataset_mixer": {"a": 2}}, "from 0 to 1"),
        ({"dataset_mixer": {"a": 1}, "dataset_configs": ["x", "y"]}, "2 names for 1 data sets"),
        ({"dataset_mixer": {"a": 1}, "dataset_splits": ["train", "validation"]}, "'validation' has not"),
        ({"dataset_mixer": {"a": 1}, "dataset_splits": "test"}, "Add the split to train on"),
        ({"dataset_mixer": {"a": 1}, "dataset_mixture": {}}, "Drop one"),
    ],
)
def test_a_bad_mixture_is_refused(load, values, message):
    with pytest.raises(UserError, match=message):
        load(**values)


def chat(question, answer):
    return [{"content": question, "role": "user"}, {"content": answer, "role": "assistant"}]


def test_preference_rows_as_the_handbook_has_them_train(run, tmp_path):
    """A text prompt beside whole conversations, with variables for the template that Parquet pads with nulls."""
    template = "{% if enable_thinking is false %}[fast]{% endif %}{{ custom_instructions }}" + tiny.TEMPLATE
    variables = [{"enable_thinking": False, "python_tools": [], "xml_tools": []}, {"custom_instructions": "Be brief."}]
    rows = [
        {
            "prompt": pair["prompt"],
            "prompt_id": str(number),
            "chosen": chat(pair["prompt"], pair["chosen"]),
            "rejected": chat(pair["prompt"], pair["rejected"]),
            "messages": chat(pair["prompt"], pair["chosen"]),
            "score_chosen": 8.0,
            "chat_template_kwargs": variables[0] | {"custom_instructions": ""} if number % 2 else variables[1],
        }
        for number, pair in enumerate(tiny.PAIRS)
    ]
    Dataset.from_list(rows[::-1]).to_parquet(tmp_path / "rows.parquet")
    flags, _ = translate_mixture({"dataset_mixture": {"datasets": [{"id": str(tmp_path / "rows.parquet")}]}})
    seen = []

    class Watched(DPO):
        def collect(self, step):
            seen.extend(step.rows)
            return super().collect(step)

    tokenizer = tiny.make_tokenizer(template)
    run(Watched(), dataset=None, tokenizer=tokenizer, prompts_per_step=6, **flags)
    texts = {tokenizer.decode(row.prompt_ids + row.completions[0].ids) for row in seen}
    assert texts == {
        f"{'[fast]' if number % 2 else 'Be brief.'}<s>[user]{pair['prompt']}</s>[assistant]{pair['chosen']}</s>"
        for number, pair in enumerate(tiny.PAIRS)
    }


def test_maths_rows_as_open_r1_has_them_train(run):
    rows = [
        {
            "problem": row["prompt"],
            "solution": f"Add them up. So it is $\\boxed{{{row['answer']}}}$.",
            "answer": str(row["answer"]),
            "generations": ["<think>", "<think>"],
            "correctness_llama": None,
            "messages": chat(row["prompt"], "<think>\nHm.\n</think>\n\nNo idea."),
        }
        for row in tiny.QUESTIONS
    ]
    names = ["accuracy", "accuracy_reward", "format", "tag_count"]
    result = run(GRPO(num_generations=2), dataset=Dataset.from_list(rows), reward_funcs=names, reward_workers=0)
    assert {sample["prompt"] for sample in result.samples} == {row["problem"] for row in rows[:3]}
    assert all(f"rewards/{name}/mean" in result.metrics[-1] for name in names)


def test_a_run_on_a_recipes_mixture_resumes_from_its_own_config(jsonl, model_dir, tmp_path):
    mixture = {"datasets": [{"id": str(jsonl(tiny.QUESTIONS)), "split": "train[1:]", "weight": 0.9}], "seed": 5}
    recipe = {
        "model_name_or_path": str(model_dir),
        "dataset_mixture": mixture | {"test_split_size": 1},
        "reward_funcs": ["length_penalty"],
        "reward_workers": 0,
        "generation_kwargs": {"stop_strings": ["e", "s"], "max_new_tokens": 8, "temperature": 0.8},
        "prompts_per_step": 2,
        "max_steps": 2,
        "save_steps": 1,
        "learning_rate": 0.01,
        "write_report": False,
        "output_dir": str(tmp_path / "run"),
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    GRPO.main(["--config", str(tmp_path / "recipe.yaml")])
    resume = ["--resume_from_checkpoint", str(tmp_path / "run/checkpoint-1"), "--output_dir", str(tmp_path / "again")]
    GRPO.main(["--config", str(tmp_path / "run/config.yaml"), *resume])
    assert (tmp_path / "again/model.safetensors").read_bytes() == (tmp_path / "run/model.safetensors").read_bytes()
