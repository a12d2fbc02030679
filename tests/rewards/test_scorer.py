import asyncio
import math
import subprocess
import sys
from contextlib import closing

import pytest
import torch

from rewards import Scorer
from rewards.scorer import Attempts
from sharding import UserError

BATCH = [Attempts("a?", {"answer": "007"}, ["7", "8", "9"], [[1], [2], [3]])]


def rewards_of(functions, weights=None, batch=BATCH):
    with closing(Scorer(functions, weights)) as scorer:
        return [score.reward for group in scorer.score(batch) for score in group]


def test_a_function_gets_trls_keywords_in_the_rows_form():
    seen, chat = {}, [{"role": "user", "content": "b?"}]

    def spy(**keywords):
        seen.update(keywords)
        return [0, 0]

    rewards_of([spy], batch=[Attempts("a?", {"answer": "007"}, ["x"], [[1]]), Attempts(chat, {}, ["y"], [[2]])])
    assert seen == {
        "prompts": ["a?", chat],
        "completions": ["x", [{"role": "assistant", "content": "y"}]],
        "completion_ids": [[1], [2]],
        "answer": ["007", None],
    }


def test_functions_of_every_form_are_summed_by_weight():
    async def later(completions):
        await asyncio.sleep(0)
        return torch.tensor([1.0, 2.0, 3.0])

    assert rewards_of(["accuracy", later, lambda completions, answer: [True] * 3], [10, 1, 0.5]) == [11.5, 2.5, 3.5]


def test_a_missing_score_gives_no_edge():
    assert rewards_of([lambda: [None, -1, -3], lambda: [1, 1, 1]]) == [-1, 0, -2]
    assert rewards_of([lambda: [None, math.nan, 1]]) == [None, None, 1]


def test_functions_with_one_name_are_told_apart():
    [[score, *_]] = Scorer([lambda: [1] * 3, lambda: [2] * 3]).score(BATCH)
    assert score.by_function == {"<lambda>": 1, "<lambda>_2": 2}


@pytest.mark.parametrize("result", [1.0, None, ["1", "2", "3"], [1, 2], [1, 2, math.inf], [[1], [2], [3]]])
def test_a_bad_result_names_the_function_and_the_value(result):
    def mine():
        return result

    with pytest.raises(UserError, match="mine returned") as error:
        rewards_of([mine])
    assert repr(result) in str(error.value)


def test_a_function_is_found_in_a_file_called_rewards_or_in_a_module(tmp_path):
    (tmp_path / "rewards.py").write_text("def score(completions):\n    return [int(c) for c in completions]\n")
    assert rewards_of([f"{tmp_path}/rewards.py:score", "rewards.accuracy"]) == [8, 8, 9]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("acuracy", "built-in name .accuracy"),
        ("mine.py", "file.py:function"),
        ("absent.py:f", "no Python file"),
        ("absent.f", "Cannot import"),
        ("rewards.absent", "has no function"),
    ],
)
def test_an_unknown_reward_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        Scorer([name])


def test_wrong_weights_and_missing_columns_are_refused():
    with pytest.raises(UserError, match="2 values for 1"):
        Scorer(["accuracy"], [1, 2])
    with pytest.raises(UserError, match="needs 'answer'"):
        Scorer(["accuracy"]).expect(["prompt", "label"])
    with pytest.raises(UserError, match=r"needs 'prompt'.* prompts\."):
        Scorer([lambda prompt: []]).expect(["prompt"])


def test_a_function_of_the_training_script_is_not_named_for_import(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("from rewards.functions import name_for_config\ndef score(): ...\nprint(name_for_config(score))")
    assert subprocess.check_output([sys.executable, script], text=True).strip() == "None"
