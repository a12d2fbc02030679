"""Finding the prompt and the answers in rows of every form."""

import json

import pytest

from algos.data.raw_rows import RawRow
from rollout import ColumnLayout
from sharding import UserError


def turn(role, content):
    return {"role": role, "content": content}


ASKED, YES, NO = turn("user", "q"), turn("assistant", "yes"), turn("assistant", "no")
SHAREGPT = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "yes"}]


def row_of(columns, **names):
    return ColumnLayout.find(columns, **names).row(RawRow("row 1", dict(columns)))


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"prompt": "a", "question": "b"}, "a"),
        ({"Prompt": "a"}, "a"),
        ({"problem": "a", "messages": [ASKED]}, "a"),
        ({"instruction": "a", "input": "b"}, "a\n\nb"),
        ({"Instruction": "a", "Input": 0}, "a\n\n0"),
        ({"instruction": "a", "input": ""}, "a"),
        ({"prompt": "[1, 2] and {'a': 1}"}, "[1, 2] and {'a': 1}"),
        *(({"prompt": text}, text) for text in ('{"role": "engineer", "name": "Al"}', '[{"value": 3}]')),
        ({"prompt": [ASKED, YES]}, [ASKED, YES]),
        ({"messages": [ASKED, YES]}, [ASKED]),
        ({"conversations": SHAREGPT}, [ASKED]),
        ({"prompt": json.dumps([ASKED])}, [ASKED]),
        ({"prompt": repr(SHAREGPT[:1])}, [ASKED]),
        ({"prompt": [{"role": "User", "content": [{"type": "text", "text": "q"}], "name": None}]}, [ASKED]),
    ],
)
def test_the_prompt_is_found(columns, expected):
    assert row_of(columns).prompt == expected


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"question": "a", "problem": "b"}, "--prompt_column"),
        ({"text": "a"}, "--prompt_column"),
        ({"prompt": " "}, "row 1 has no 'prompt'"),
        ({"prompt": [turn("user", "")]}, "no text from the user"),
        ({"prompt": [{"speaker": "human", "value": "a"}]}, '"role" and "content"'),
        ({"prompt": [turn("narrator", "a")]}, "the role 'narrator'"),
        ({"prompt": [turn("user", [{"type": "image"}])]}, "needs text"),
        ({"prompt": '[{"role": "user", "content": "cut'}, "not valid"),
        ({"prompt": "\ud83d"}, "no character"),
    ],
)
def test_an_unclear_prompt_is_refused(columns, message):
    with pytest.raises(UserError, match=message):
        row_of(columns).prompt  # noqa: B018


def test_columns_can_be_named():
    row = row_of({"question": "a", "problem": "b", "Gold": "007"}, prompt="problem", answer="gold")
    assert (row.prompt, row.columns["answer"]) == ("b", "007")


def test_a_column_that_looks_like_part_of_the_prompt_is_named(caplog):
    assert row_of({"Body": "Ann has 3.", "Question": "How many?"}).prompt == "How many?"
    assert "'Body' is not part of the prompt" in caplog.text


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"prompt": "q", "chosen": [YES], "rejected": "no"}, ("q", [[YES], "no"])),
        ({"conversations": SHAREGPT[:1], "Chosen": SHAREGPT[1], "Rejected": NO}, ([ASKED], [[YES], [NO]])),
        ({"chosen": [ASKED, YES], "rejected": [ASKED, NO], "source": "x"}, ([ASKED], [[YES], [NO]])),
        ({"prompt": "q", "chosen": [ASKED, YES], "rejected": [ASKED, NO]}, ([ASKED], [[YES], [NO]])),
        ({"chosen": [ASKED, NO, ASKED, YES], "rejected": [ASKED, NO, ASKED, NO]}, ([ASKED, NO, ASKED], [[YES], [NO]])),
        ({"chosen": "The sky is blue.", "rejected": "The sky is black."}, ("The sky is", [" blue.", " black."])),
        (
            {"chosen": "Human: q\n\nAssistant: I say yes", "rejected": "Human: q\n\nAssistant: I say no"},
            ("Human: q\n\nAssistant:", [" I say yes", " I say no"]),
        ),
    ],
)
def test_pairs_of_every_form(columns, expected):
    assert row_of(columns).prompt_and_answers("chosen", "rejected") == expected


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"query": "q", "chosen": "It is yes", "rejected": "It is no"}, "--prompt_column"),
        ({"chosen": "Seven.", "rejected": "Nine."}, "share no prefix"),
        ({"chosen": [YES], "rejected": [NO]}, "--prompt_column"),
        ({"chosen": [ASKED, YES], "rejected": [turn("user", "other"), NO]}, "the same question"),
        ({"prompt": "q", "chosen": [ASKED, YES], "rejected": [NO]}, "not for the other"),
        ({"prompt": "q", "chosen": [turn("assistant", " ")], "rejected": [NO]}, "empty answer in 'chosen'"),
    ],
)
def test_a_pair_is_never_without_its_question(columns, message):
    with pytest.raises(UserError, match=message):
        row_of(columns).prompt_and_answers("chosen", "rejected")
