"""Every source gives its values as they were written, or names what is wrong with it."""

import csv
import gzip
import io
import json

import pytest
from datasets import Dataset, DatasetDict
from hypothesis import given, settings
from hypothesis import strategies as st

from algos.data.sources import DatasetReader, NoSuchSplit
from algos.data.text_encoding import open_text
from rollout import BadRow, ColumnLayout
from sharding import UserError

ROWS = [{"prompt": "café, \u2028two\nlines", "answer": "007"}, {"prompt": "b", "answer": "NA"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,answer\n"café, \u2028two\nlines",007\nb,NA\n'


def columns_of(records):
    rows = []
    for record in records:
        if isinstance(record, BadRow):
            raise record
        rows.append(record.columns)
    return rows


def read(source, split="train", **options):
    source = str(source) if hasattr(source, "suffix") else source
    return columns_of(DatasetReader(split, known_columns=ColumnLayout.KNOWN_NAMES, **options).read(source))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL.encode()),
        ("a.JSONL", (JSONL + "\n").replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)),
        ("a.json", JSONL.encode("utf-16")),
        ("a.json", json.dumps(ROWS, indent=2).encode()),
        ("a.json", "\n".join(json.dumps(row, indent=2) for row in ROWS).encode()),
        ("a.csv", CSV.encode()),
        ("a.csv", CSV.replace(",answer", ", answer").replace(",007", ", 007").replace(",NA", ", NA").encode()),
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-16")),
        ("a.csv", CSV.replace("b,", "\ufeffprompt,answer\nb,").encode()),
        ("a.csv", ' prompt ;answer;\n;;\n"café, \u2028two\nlines";007;\nb;NA;\n'.encode("utf-8-sig")),
        ("a.csv", ("sep=,\nQuestion\nMy rows; all of them,\n\n" + CSV).encode()),
        ("a.tsv", 'prompt\tanswer\n"café, \u2028two\nlines"\t007\nb\tNA\n'.encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_files_give_their_values_as_written(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name) == ROWS


def test_cp1252_is_said_and_another_encoding_can_be_named(tmp_path, caplog):
    (tmp_path / "a.csv").write_bytes("prompt\ncafé, 5 €\n".encode("cp1252"))
    assert read(tmp_path / "a.csv") == [{"prompt": "café, 5 €"}]
    assert "read as cp1252" in caplog.text
    (tmp_path / "a.csv").write_bytes("prompt\nдля\n".encode("cp1251"))
    assert read(tmp_path / "a.csv", encoding="cp1251") == [{"prompt": "для"}]
    with pytest.raises(UserError, match="no text encoding 'nonsense'"):
        read(tmp_path / "a.csv", encoding="nonsense")


TRAPS = ["007", "NA", "1.50", "2024-01-05", "18", "", "null", "True", "1e5", " padded ", "=1+1", '"', "prompt", "5 €"]
CELLS = st.sampled_from(TRAPS) | st.text("aé 0,;\t|\"'\n\\{[", max_size=8)
TABLES = st.lists(st.fixed_dictionaries({"prompt": CELLS.map("q{}".format), "answer": CELLS, "x y": CELLS}), min_size=1)


@pytest.mark.parametrize("form", [",", ";", "\t", "jsonl", "json"])
@given(
    rows=TABLES,
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    zipped=st.booleans(),
    chunk=st.integers(2, 50),
)
def test_random_tables_survive_every_form(tmp_path_factory, form, rows, encoding, ending, zipped, chunk):
    text = io.StringIO()
    if form == "json":
        json.dump(rows, text, ensure_ascii=False, indent=1)
    elif form == "jsonl":
        text.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    else:
        csv.writer(text, delimiter=form, lineterminator="\n").writerows(
            [rows[0], *(map(row.get, rows[0]) for row in rows)]
        )
    data = text.getvalue().replace("\n", ending).encode(encoding)
    path = tmp_path_factory.getbasetemp() / f"table.{form if len(form) > 1 else 'csv'}{'.gz' * zipped}"
    path.write_bytes(gzip.compress(data) if zipped else data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("algos.data.json_reader._CHUNK", chunk)
        assert read(path) == rows


@settings(max_examples=10)
@given(rows=TABLES)
def test_objects_parquet_and_saved_data_sets(tmp_path_factory, rows):
    folder, dataset = tmp_path_factory.mktemp("saved"), Dataset.from_list(rows)
    splits = DatasetDict(train=dataset, test=dataset.select([0]))
    dataset.to_parquet(folder / "a.parquet")
    dataset.save_to_disk(folder / "one")
    splits.save_to_disk(folder / "two")
    for source in (rows, dataset, splits, *(folder / name for name in ("a.parquet", "one", "two"))):
        assert read(source) == rows
    assert read(splits, "test") == read(folder / "two", "test") == rows[:1]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_repository_has_configs_and_splits_and_its_tables_are_not_retyped(tmp_path, monkeypatch, suffix):
    """datasets reads a folder with a card as it does a repository on the Hub."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / ".cache")
    files = f"[{{split: test, path: b.{suffix}}}]"
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n- config_name: main\n  data_files: {files}\n---\n")
    (tmp_path / "b.csv").write_text(CSV)
    Dataset.from_list(ROWS).to_parquet(tmp_path / "b.parquet")
    assert columns_of(DatasetReader("test", "main").hub(str(tmp_path))) == ROWS
    with pytest.raises(NoSuchSplit):
        DatasetReader("train", "main").hub(str(tmp_path))
    with pytest.raises(UserError, match="--dataset_config"):
        DatasetReader("test", "absent").hub(str(tmp_path))


def test_a_folder_is_split_by_its_file_names(tmp_path, jsonl):
    jsonl(ROWS, "part.jsonl")
    assert read(tmp_path) == ROWS
    with pytest.raises(NoSuchSplit):
        read(tmp_path, "test", unsplit_ok=False)
    (tmp_path / "part.jsonl").rename(tmp_path / "sums_test.jsonl")
    with pytest.raises(NoSuchSplit):  # never train on the test rows
        read(tmp_path)
    jsonl(ROWS[:1], "train-0.jsonl")
    assert (read(tmp_path), read(tmp_path, "test")) == (ROWS[:1], ROWS)


def test_a_folders_config_is_a_sub_folder_and_its_dev_rows_are_not_for_training(tmp_path, jsonl, caplog):
    for name, rows in (("main", ROWS), ("other", ROWS[:1])):
        (tmp_path / name).mkdir()
        jsonl(rows, f"{name}/train.jsonl")
    assert read(tmp_path, config="main") == ROWS
    assert read(tmp_path / "other", config="main") == ROWS[:1]
    assert "--dataset_config has no effect" in caplog.text
    (tmp_path / "main/train.jsonl").rename(tmp_path / "main/dev.jsonl")
    with pytest.raises(NoSuchSplit):
        read(tmp_path, config="main")


@pytest.mark.parametrize("form", ["{}1", "{}ing", "{}set", "my{}Data"])
def test_a_test_file_is_known_in_any_spelling(tmp_path, jsonl, form):
    for split, rows in (("train", ROWS), ("test", ROWS[:1])):
        jsonl(rows, form.format(split.title() if "my" in form else split) + ".jsonl")
    assert (read(tmp_path), read(tmp_path, "test")) == (ROWS, ROWS[:1])


@pytest.mark.parametrize(("other", "message"), [("b/train.jsonl", "--dataset_config"), ("a/train.json", "two formats")])
def test_the_same_split_twice_is_refused(tmp_path, jsonl, other, message):
    for name in ("a/train.jsonl", other):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        jsonl(ROWS, name)
    with pytest.raises(UserError, match=message):
        read(tmp_path)


def nested(depth):
    return b'{"prompt": ' + b"[" * depth + b"]" * depth + b"}"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": \n', "line 3 is not valid JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n"b"\n', "line 2 is a str"),
        ("a.jsonl", b'{"prompt": "caf\xc3\xa9"}\n{"prompt": "caf\xe9"}', "line 2 has bytes that are not text"),
        ("a.json", b'[\n{"prompt": "a"},\n{"prompt": b}]', "line 3 is not valid JSON"),
        ("a.json", b'[{"prompt": "a"}', "Expecting ',' or ']'"),
        ("a.jsonl", b'["a"]\n["b"]\n', "is a str"),
        ("a.csv", b'prompt,answer\n"a\nb",1\na,1,000\n', "line 4 has 3 cells"),
        ("a.csv", b"prompt,prompt\na,b\n", "two columns"),
        ("a.csv", b'prompt\n"a\nb\n', "from line 2 on"),
        ("a.csv.gz", gzip.compress(b"prompt\na\n")[:-6], "Cannot read"),
        ("a.parquet", b"no", "Cannot read"),
        ("a.xlsx", b"no", "Cannot tell the format"),
        ("a.jsonl", nested(101), "limit of 100 levels"),
        ("a.jsonl", nested(20_000), "limit of 100 levels"),
        ("a.json", b"[" + nested(20_000) + b"]", "limit of 100 levels"),
        ("a.jsonl", b"x" * 300_000, "line 1 is longer than the limit"),
        ("a.json", b'[{"prompt": "' + b"x" * 300_000, "longer than the limit"),
        ("a.csv", b"prompt\n" + b"x" * 300_000, "line 2 is longer than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_line(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr("algos.data.raw_rows.MAX_CHARACTERS", 200_000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message) as error:
        read(tmp_path / name)
    assert name in str(error.value)


def test_a_damaged_byte_in_a_utf8_file_does_not_garble_the_other_rows(tmp_path):
    line = '{"prompt": "Où est le café ?"}\n'
    (tmp_path / "a.jsonl").write_bytes(line.encode() * 300 + b'{"prompt": "caf\xe9"}\n')
    with open_text(tmp_path / "a.jsonl", None) as file:
        assert list(file)[:-1] == [line] * 300
