"""A gold that is no string is judged as what it holds, or else refused before training."""

import datetime
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

import rewards
from rewards import Scorer, accuracy, exact_match
from sharding import UserError

SQUAD = {"text": ["Denver Broncos", "Broncos"], "answer_start": [177, 184]}
GOLDS = [
    ({"style": "rule", "ground_truth": "7"}, ["7", "It is 7."], ["8", "rule"]),
    ({"ground_truth": {"target": np.array(["Lisbon", "Lisboa"])}}, ["Lisbon", "Lisboa"], ["Rome"]),
    (["Lisbon", "Lisboa"], ["Lisbon", "The answer is Lisboa."], ["Rome", "Lisbon or Rome"]),
    ([3, 5], ["3", r"\boxed{5}"], ["4", "3, 5", "[3, 5]", "3 or 4"]),
    (("7", None, ""), ["7"], ["", "None"]),
    (SQUAD, ["Broncos", "the Denver Broncos"], ["177"]),
    ([{"text": "Broncos", "answer_start": 184}], ["Broncos"], ["184"]),
    ({"value": "Lisbon", "aliases": ["Lisboa"]}, ["Lisbon", "Lisboa"], ["Rome"]),
    ([{"role": "assistant", "content": r"So \boxed{7}"}], ["7"], ["8"]),
    (True, ["True", "The answer is yes."], ["False", "no", "1"]),
    (np.False_, ["false", "No."], ["True", "0"]),
    (18.0, ["18"], ["180"]),
    (0.1 + 0.2, ["0.3"], ["0.31"]),
    (1 / 3, ["1/3"], ["0.33"]),
    (np.float32(0.1), ["0.1"], ["1"]),
    (float(np.float32(0.1)), ["0.1"], ["0.11"]),
    (float("inf"), [r"\boxed{\infty}"], ["0"]),
    (np.int64(7), ["7"], ["64"]),
    (np.array([7, 8]), ["7", "8"], ["78"]),
    (Decimal("1.50"), ["1.5"], ["150"]),
    (Fraction(1, 2), ["0.5"], ["2"]),
    (datetime.datetime(2024, 1, 5), ["It was on 2024-01-05."], ["2024-05-01"]),
    ("Natalia sold 48 and 24. So she sold 72 clips.", ["72"], ["48"]),
]


@pytest.mark.parametrize(("gold", "right", "wrong"), GOLDS, ids=[str(row[0])[:30] for row in GOLDS])
def test_a_gold_of_any_type_accepts_what_it_holds(gold, right, wrong):
    assert accuracy(right + wrong, [gold] * len(right + wrong)) == [1] * len(right) + [0] * len(wrong)


def test_the_answer_that_check_tries_scores():
    golds = [gold for gold, _, _ in GOLDS]
    tried = [str(rewards.gold_of({"answer": gold})) for gold in golds]
    assert accuracy(tried, golds) == exact_match(tried, golds) == [1] * len(golds)


def test_verls_rows_score_with_no_flag():
    columns = {"data_source": "sums", "reward_model": {"style": "rule", "ground_truth": "2"}, "extra_info": {"n": 1}}
    with Scorer(["accuracy", "exact_match"], workers=0) as scorer:
        assert scorer.objection(columns) is None
    keywords = {name: [value] * 2 for name, value in columns.items()}
    assert accuracy(["2", "3"], **keywords) == exact_match(["2", "3"], **keywords) == [1, 0]
    assert rewards.gold_of(columns) == "2"
    assert rewards.gold_of({"reward_model": "some/model"}) is None


def test_verls_gold_scores_from_a_csv_cell():
    cells = ['{"style": "rule", "ground_truth": "2"}', "{'style': 'rule', 'ground_truth': '2'}"]
    assert accuracy(["2", "2"], cells) == [1, 1]
    assert accuracy(["2", "3"], reward_model=cells) == [1, 0]


def test_exact_match_takes_any_accepted_answer():
    assert exact_match(["Broncos", "Denver Broncos", "broncos"], [SQUAD] * 3) == [1, 1, 0]


@pytest.mark.parametrize(
    "gold",
    [{"inputs": ["1"], "outputs": ["2"]}, {"ground_truth": {"target": 24, "numbers": [4, 6]}}, [[1, 0], [0, 1]], b"7"],
    ids=str,
)
def test_a_gold_that_cannot_be_judged_is_refused(gold):
    with Scorer(["accuracy"], workers=0) as scorer:
        assert "--answer_column" in (scorer.objection({"answer": gold, "solution": "7"}) or "")
    with pytest.raises(UserError, match=r"cannot be judged.*--answer_column"):
        accuracy(["7"], [gold])


@pytest.mark.parametrize("gold", [[], [""], {"text": [], "answer_start": []}, {"ground_truth": None}, Decimal("nan")])
def test_an_empty_gold_is_a_missing_one(gold):
    with Scorer(["accuracy"], workers=0) as scorer:
        assert "--answer_column" in (scorer.objection({"answer": gold}) or "")
    assert accuracy(["7"], [gold]) == [None]


def test_an_essay_is_a_gold_for_exact_match_alone():
    from rewards.builtin.golds import gold_objection

    columns = {"answer": "The river runs past the old town. " * 6}
    assert "a long text" in gold_objection(columns, "accuracy")
    assert gold_objection(columns, "exact_match") is None
    assert gold_objection({"answer": columns["answer"] + r"\boxed{Tagus}"}, "accuracy") is None


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": ["Rome", "Lisbon"], "answer": 1},
        {"options": ["Rome", "Lisbon"], "answer": "Lisbon"},
        {"choices": "['Rome', 'Lisbon']", "answer": "1"},
    ],
)
def test_a_gold_may_be_the_index_or_the_text_of_a_choice_that_the_prompt_lists(columns):
    completions = ["The answer is B.", "The answer is Lisbon.", "The answer is A.", "The answer is 1."]
    columns = columns | {"prompts": [{"role": "user", "content": "The capital?\nA. Rome\nB. Lisbon"}]}
    assert accuracy(completions, **{name: [value] * 4 for name, value in columns.items()}) == [1, 1, 0, 0]
