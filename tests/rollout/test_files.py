import gzip
import json

import pytest
from datasets import Dataset, DatasetDict

from rollout.data.files import NoSuchSplit, Record, read_records
from rollout.data.rows import find_prompts
from sharding import UserError

ROWS = [{"prompt": "café, \u2028two\nlines", "answer": "007"}, {"prompt": "b", "answer": "NA"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,answer\n"café, \u2028two\nlines",007\nb,NA\n'


def read(source, split="train", **options):
    return [record.columns for record in read_records(source, split, **options)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL.encode()),
        ("a.JSONL", (JSONL + "\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)),
        ("a.json", JSONL.encode("utf-16")),
        ("a.json", json.dumps(ROWS, indent=2).encode()),
        ("a.csv", CSV.encode()),
        ("a.csv", ' prompt ;answer;\n;;\n"café, \u2028two\nlines";007;\nb;NA;\n'.encode("utf-8-sig")),
        ("a.tsv", 'prompt\tanswer\n"café, \u2028two\nlines"\t007\nb\tNA\n'.encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_files_give_their_values_as_written(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(str(tmp_path / name)) == ROWS


def test_objects_parquet_and_saved_data_sets(tmp_path):
    dataset = Dataset.from_list(ROWS)
    splits = DatasetDict(train=dataset, test=dataset.select([1]))
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "one")
    splits.save_to_disk(tmp_path / "two")
    for source in (ROWS, dataset, splits, *(str(tmp_path / name) for name in ("a.parquet", "one", "two"))):
        assert read(source) == ROWS
    assert read(splits, "test") == read(str(tmp_path / "two"), "test") == ROWS[1:]


def test_a_folder_is_split_by_its_file_names(tmp_path, jsonl):
    jsonl(ROWS, "part.jsonl")
    assert read(str(tmp_path)) == ROWS
    with pytest.raises(NoSuchSplit):
        read(str(tmp_path), "test", unsplit_ok=False)
    (tmp_path / "part.jsonl").rename(tmp_path / "sums_test.jsonl")
    with pytest.raises(NoSuchSplit):  # never train on the test rows
        read(str(tmp_path))
    jsonl(ROWS[:1], "train-0.jsonl")
    assert (read(str(tmp_path)), read(str(tmp_path), "test")) == (ROWS[:1], ROWS)


def test_a_folders_config_is_a_sub_folder_and_its_dev_rows_are_not_for_training(tmp_path, jsonl, caplog):
    for name, rows in (("main", ROWS), ("other", ROWS[:1])):
        (tmp_path / name).mkdir()
        jsonl(rows, f"{name}/train.jsonl")
    assert read(str(tmp_path), config="main") == ROWS
    assert read(str(tmp_path / "other"), config="main") == ROWS[:1]
    assert "--dataset_config has no effect" in caplog.text
    (tmp_path / "main/train.jsonl").rename(tmp_path / "main/dev.jsonl")
    with pytest.raises(NoSuchSplit):
        read(str(tmp_path), config="main")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": \n', "line 3 is not valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n"b"\n', "line 2 is a str"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": "caf\xe9"}', "line 2 is not UTF-8"),
        ("a.csv", b"prompt,answer\na,1,000\n", "line 2 has 3 cells"),
        ("a.csv", b"prompt,prompt\na,b\n", "two columns"),
        ("a.csv", b'prompt\n"a\nb\n', "Cannot read"),
        ("a.parquet", b"no", "Cannot read"),
        ("a.xlsx", b"no", "Cannot tell the format"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message) as error:
        read(str(tmp_path / name))
    assert name in str(error.value)


def prompt_of(columns, column=None):
    return find_prompts([Record("row 1", columns)], column)[0].prompt


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"prompt": "a", "question": "b"}, "a"),
        ({"Prompt": "a"}, "a"),
        ({"question": "a", "input": "b"}, "a"),
        ({"instruction": "a", "input": "b"}, "a\n\nb"),
        ({"instruction": "a", "input": ""}, "a"),
    ],
)
def test_the_prompt_column_is_found(columns, expected):
    assert prompt_of(columns) == expected


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"question": "a", "problem": "b"}, "--prompt_column"),
        ({"chosen": "a", "rejected": "b"}, "--prompt_column"),
        ({"prompt": " "}, "row 1 has no 'prompt'"),
        ({"prompt": [{"from": "human", "value": "a"}]}, '"role" and "content"'),
    ],
)
def test_an_unclear_prompt_is_refused(columns, message):
    with pytest.raises(UserError, match=message):
        prompt_of(columns)


def test_the_prompt_column_can_be_named():
    assert prompt_of({"question": "a", "problem": "b"}, "problem") == "b"
