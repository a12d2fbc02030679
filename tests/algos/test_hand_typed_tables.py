"""Tables with stray quotes or a doubtful header are read as they were meant, or refused."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from algos.data.sources import DatasetReader
from rollout import BadRow, ColumnLayout
from sharding import UserError

DELIMITERS = pytest.mark.parametrize("delimiter", ["\t", ",", ";", "|"], ids=["tab", "comma", "semicolon", "bar"])


@pytest.fixture
def read(tmp_path):
    """The values of each row of a table, in which `~` stands for the delimiter."""

    def read(text, delimiter=",", known=(), name=None):
        path = tmp_path / (name or ("a.tsv" if delimiter == "\t" else "a.csv"))
        path.write_text(text.replace("~", delimiter))
        rows = list(DatasetReader("train", known_columns={*ColumnLayout.KNOWN_NAMES, *known}).read(str(path)))
        for row in rows:
            if isinstance(row, BadRow):
                raise row
        return [list(row.columns.values()) for row in rows]

    return read


@DELIMITERS
@pytest.mark.parametrize(
    "rows",
    [
        '"Veni vidi: who said it?~Caesar\nAdd 1 and 1~2\nIn cm: 2"~5.08\n',
        '"Veni vidi: who said it?~Caesar\n\nIn cm: 2"~5.08\n',
        'Quote Caesar~"Veni\nAn inch~1"\n',
        '"Veni vidi: who said it?~Caesar\nAn inch~1"\n',
        '"Veni vidi: who said it?~Caesar\nIs 2" a length?~yes\n',
        '"Veni vidi: who said it?~Caesar\nAdd 1 and 1~2\n',
        '"He said "hi" to me"~1\n',
        '"He said \\"hi\\" to me"~1\n',
    ],
)
def test_a_stray_quote_is_named_and_merges_no_rows(read, delimiter, rows):
    with pytest.raises(UserError, match=r"line 2.*quote.*double the quotes"):
        read(f"prompt~answer\n{rows}Add 2 and 2~4\n", delimiter)


def test_quoted_lines_that_look_like_rows_are_believed_in_prose_or_in_a_file_that_needs_quotes(read, caplog):
    assert read('prompt,answer\n"a, b",1\n"Well, c\nd",4\n') == [["a, b", "1"], ["Well, c\nd", "4"]]
    assert not caplog.text
    assert read('prompt,answer\n"Well, c\nd",4\n') == [["Well, c\nd", "4"]]
    assert "line 2 has a quote that closes on line 3" in caplog.text
    assert read('prompt,answer\n"a, b",1\n"1,2\n3",4\n') == [["a, b", "1"], ["1,2\n3", "4"]]
    assert "line 3 has a quote that closes on line 4" in caplog.text


@DELIMITERS
@pytest.mark.parametrize("cell", ['"Ouch" is what kind of word?', '"Yes" or "no"', '"Paris".', 'A 5" nail', '"a, b" c'])
def test_a_quoted_phrase_in_a_cell_is_text(read, delimiter, cell):
    assert read(f'prompt~answer\n{cell}~"a~b"\nc~{cell}\n', delimiter) == [[cell, f"a{delimiter}b"], ["c", cell]]


@DELIMITERS
def test_padding_around_a_quoted_cell_is_dropped_and_other_padding_stays(read, delimiter):
    text = 'prompt~answer\na~ "5"\n "b" ~  "6~7" \n"c\nd" ~ "e\nf"\n g ~ ""\n" ""h"""~ i\n'
    assert read(text, delimiter) == [["a", "5"], ["b", f"6{delimiter}7"], ["c\nd", "e\nf"], [" g ", ""], [' "h"', " i"]]


def test_a_table_typed_with_spaces_loses_them_beside_quoted_commas_too(read):
    assert read('prompt, answer, id\na, "1,000", x\nb, "Hi" there, y\n') == [
        ["a", "1,000", "x"],
        ["b", '"Hi" there', "y"],
    ]


CELLS = st.text('a ,;\t"\n\\', max_size=6)


@settings(max_examples=150)
@given(
    rows=st.lists(st.tuples(CELLS.map("{}q".format), CELLS).map(list), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_a_csv_writer_saved_is_read_as_written(tmp_path_factory, rows, delimiter, quoting):
    rows = [[f"a{delimiter}b", "c"], *rows]  # which shows that the file relies on quotes
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([["prompt", "answer"], *rows])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_text(text.getvalue(), newline="")
    found = DatasetReader("train", known_columns=ColumnLayout.KNOWN_NAMES).read(str(path))
    assert [list(row.columns.values()) for row in found] == rows


@DELIMITERS
@pytest.mark.parametrize(
    "table",
    [
        "Vraag~Antwoord\nOne?~1\nA query?~question\nTwo?~2\n",
        "Vraag~Antwoord\nA query?~ Question\nTwo?~2\n",
        "Vraag~Antwoord\nOne?~1\nquestion~answer\nTwo?~2\n",
        "My rows\n\nVraag~Antwoord\nOne?~1\n\nprompt~on time\nTwo?~2\n",
        "~Vraag~Antwoord\n0~A query?~question\n1~Two?~2\n",
        "Vraag\nOne?\nquestion\nTwo?\n",
    ],
)
def test_a_data_cell_with_a_columns_name_is_not_the_header(read, delimiter, table):
    with pytest.raises(UserError, match="--prompt_column"):
        read(table, delimiter)
    rows = read(table, delimiter, known=["vraag"])
    assert len(rows) == len(table.partition("Vraag")[2].replace("\n\n", "\n").splitlines()) - 1


def test_another_delimiter_does_not_cut_a_header_out_of_a_cell(read):
    assert read("Vraag,Antwoord\nPick one|question|answer|x,1\nTwo?,2\n")[0] == ["Pick one|question|answer|x", "1"]
    assert read("prompt\nA comma,question\nTwo?\n") == [["A comma,question"], ["Two?"]]


@pytest.mark.parametrize("titles", ["Sums, week 1\n", "Author,Ada\nDate,today\n\n"])
def test_titles_as_wide_as_the_table_are_skipped_with_a_warning(read, caplog, titles):
    assert read(f"{titles}prompt,answer\nOne?,1\n") == [["One?", "1"]]
    assert "--prompt_column" in caplog.text


def test_a_spreadsheets_total_is_pointed_out(read, caplog):
    assert read("prompt,answer\nOne?,1\nTwo?,2\nTotal,3\n\n")[-1] == ["Total", "3"]
    assert "line 4 looks like a total" in caplog.text


def test_the_lines_of_one_row_count_together_towards_its_limit(read, monkeypatch):
    monkeypatch.setattr("algos.data.raw_rows.MAX_CHARACTERS", 1000)
    cell = '"' + "text\n" * 150 + '"'
    with pytest.raises(UserError, match=r"line 2.* longer than the limit of 1,000"):
        read(f"prompt,answer\n{cell},{cell}\n")


@pytest.mark.parametrize("form", ["{}\n", "[{}]"])
@pytest.mark.parametrize("row", ['{"prompt": "a", "prompt": "b"}', '{"x": [{"prompt": "a", "prompt": "b"}]}'])
def test_a_json_row_with_a_repeated_key_is_bad(read, form, row):
    with pytest.raises(BadRow, match=r"line 1.* has the key 'prompt' twice"):
        read(form.format(row), name="a.json")
