import asyncio
import ctypes
import math
import os
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from dataclasses import replace

import psutil
import pytest
import torch

from rewards import Scorer
from rewards.inputs import RewardInput, TrainingProgress
from sharding import UserError

BATCH = [RewardInput("a?", {"answer": "007"}, ["7", "8", "9"], [[1], [2], [3]], "rows.csv, line 2")]
TWO_ROWS = [*BATCH, replace(BATCH[0], texts=["1", "x", "3"], where="rows.csv, line 3")]


def rewards_in(scores):
    return [score.reward for group in scores.by_row for score in group]


def rewards_of(functions, weights=None, batch=BATCH, **options):
    with closing(Scorer(functions, weights, **options)) as scorer:
        return rewards_in(scorer.score(batch, TrainingProgress()))


def test_a_function_gets_trls_keywords_in_the_rows_form():
    seen, chat = {}, [{"role": "user", "content": "b?"}]

    def spy(**keywords):
        seen.update(keywords)
        return [0, 0]

    rewards_of([spy], batch=[RewardInput("a?", {"answer": "007"}, ["x"], [[1]]), RewardInput(chat, {}, ["y"], [[2]])])
    assert all(map(callable, (seen.pop("log_metric"), seen.pop("log_extra"))))
    assert seen == {
        "trainer_state": TrainingProgress(),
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
    [[score, *_]] = Scorer([lambda: [1] * 3, lambda: [2] * 3]).score(BATCH, TrainingProgress()).by_row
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
        ("./absent/model", "Cannot load a model"),
    ],
)
def test_an_unknown_reward_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        Scorer([name])


def test_wrong_weights_and_missing_columns_are_refused():
    with pytest.raises(UserError, match="2 values for 1"):
        Scorer(["accuracy"], [1, 2])
    with pytest.raises(UserError, match="needs 'answer'"):
        Scorer([lambda answer: []]).expect(["prompt", "label"])
    with pytest.raises(UserError, match=r"needs 'prompt'.* prompts,"):
        Scorer([lambda prompt: []]).expect(["prompt"])


def test_a_parameter_finds_its_column_or_its_setting():
    def mine(gold_answer, scale, max_completion_length, **others):
        assert "scale" not in others
        return [gold * scale + max_completion_length for gold in gold_answer]

    batch = [replace(BATCH[0], columns={"Gold Answer": 2})]
    assert rewards_of([mine], batch=batch, kwargs={"scale": 10}, max_completion_length=5) == [25] * 3
    with pytest.raises(UserError, match="No reward has a parameter 'patern'"):
        Scorer(["regex_format"], kwargs={"patern": "a"})


@pytest.mark.parametrize("workers", [0, 2])
def test_what_a_function_logs_comes_back(workers):
    def mine(completions, log_metric, log_extra):
        log_metric("digits", sum(map(str.isdigit, completions)) / len(completions))
        log_extra("twice", [text * 2 for text in completions])
        return [0] * len(completions)

    with closing(Scorer([mine], workers=workers)) as scorer:
        scores = scorer.score(TWO_ROWS, TrainingProgress())
    assert scores.metrics == {"digits": pytest.approx(5 / 6), "rewards/mine/failures": 0}
    assert [score.extras for score in scores.by_row[1]] == [{"twice": text} for text in ("11", "xx", "33")]


def test_rewards_written_for_trl_run_unchanged():
    from trl.rewards import accuracy_reward, get_soft_overlong_punishment, think_format_reward

    texts = [r"<think>a</think> \boxed{\frac{1}{3}}", r"\boxed{2}"]
    batch = [RewardInput([{"role": "user", "content": "a?"}], {"solution": r"$\frac{1}{3}$"}, texts, [[1], [1, 2]])]
    functions = [accuracy_reward, think_format_reward, get_soft_overlong_punishment(2, 1)]
    assert rewards_of(functions, [1, 10, 100], batch) == [11, -100]


@pytest.mark.parametrize("how", ["raises", "exits", "crashes", "sleeps", "hangs in C"])
def test_a_failure_costs_one_completion_its_score_and_is_named(caplog, how):
    def mine(completions):
        if "x" in completions:
            {
                "raises": lambda: int("x"),
                "exits": lambda: sys.exit(3),
                "crashes": lambda: os._exit(3),
                "sleeps": lambda: time.sleep(1e6),
                "hangs in C": lambda: ctypes.PyDLL(None).pause(),  # with the interpreter's lock held
            }[how]()
        return [int(text) for text in completions]

    with closing(Scorer([mine], timeout=60 if how in ("raises", "exits", "crashes") else 1.5)) as scorer:
        scores = scorer.score(TWO_ROWS, TrainingProgress())
    assert rewards_in(scores) == [7, 8, 9, 1, None, 3]
    assert scores.metrics["rewards/mine/failures"] == 1
    assert "mine failed for 1 of 6 completions" in caplog.text
    assert "rows.csv, line 3" in caplog.text


def test_the_survivors_of_a_failure_are_still_scored_together():
    def relative(completions):
        return [int(text) / max(map(int, completions)) for text in completions]

    assert rewards_of([relative], batch=TWO_ROWS[1:]) == [1 / 3, None, 1]


def test_a_worker_is_no_rank_and_sees_its_ranks_gpu(monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "LOCAL_RANK": "1", "CUDA_VISIBLE_DEVICES": "4,6"}.items():
        monkeypatch.setenv(name, value)

    def mine():
        return [int(os.environ.get(name, 0)) for name in ("WORLD_SIZE", "LOCAL_RANK", "CUDA_VISIBLE_DEVICES")]

    assert rewards_of([mine], workers=1) == [0, 0, 6]


def test_a_function_that_always_hangs_is_given_up_with_all_that_it_started(tmp_path):
    def mine():
        (tmp_path / str(subprocess.Popen(["sleep", "1000"]).pid)).touch()
        time.sleep(1e6)

    with pytest.raises(UserError, match=r"(?s)every completion.*ran past --reward_timeout of 1 s"):
        rewards_of([mine], batch=BATCH * 20, timeout=1)
    started = [int(path.name) for path in tmp_path.iterdir()]
    assert 0 < len(started) <= 5  # the batch, a row and three completions
    for pid in started:
        with suppress(psutil.NoSuchProcess):
            deadline = time.monotonic() + 60  # a process that has been killed takes a moment to go
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.01)


def test_failure_for_most_of_a_batch_stops_with_the_users_traceback():
    with closing(Scorer([lambda completions: [1 / (text == "7") for text in completions]])) as scorer:
        assert rewards_in(scorer.score(BATCH, max_failures=2)) == [1, None, None]
        with pytest.raises(UserError, match=r"(?s)2 of 3 completions.*line 2.*test_scorer\.py.*ZeroDivision") as error:
            scorer.score(BATCH, TrainingProgress())
    assert "functions.py" not in str(error.value)


def test_workers_score_side_by_side(tmp_path):
    def meet(completions):
        (tmp_path / str(os.getpid())).touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.01)
        return [ord(text) for text in completions]

    assert rewards_of([meet], batch=TWO_ROWS, workers=2, timeout=60) == list(map(ord, "7891x3"))


def test_a_named_file_is_imported_once_in_a_worker_and_keeps_its_state(tmp_path):
    (tmp_path / "beside.py").write_text("START = 10")
    (tmp_path / "mine.py").write_text(
        "import itertools, os, beside\ncalls = itertools.count(beside.START)\n"
        "def first():\n    return [next(calls)] * 3\n"
        f"def second():\n    return [next(calls) * (os.getpid() != {os.getpid()})] * 3\n"
    )
    with closing(Scorer([f"{tmp_path}/mine.py:first", f"{tmp_path}/mine.py:second"])) as scorer:
        assert [rewards_in(scorer.score(BATCH, TrainingProgress()))[0] for _ in range(2)] == [21, 25]


def test_what_cannot_run_in_a_worker_is_named(tmp_path):
    lock = threading.Lock()
    with pytest.raises(UserError, match="--reward_workers 0"):
        Scorer([lambda: lock], timeout=5)
    with pytest.raises(UserError, match="Only a worker"):
        Scorer(["accuracy"], timeout=5, workers=0)
    (tmp_path / "mine.py").write_text("import absent_library\n")
    with pytest.raises(UserError, match=r"(?s)Cannot import the reward.*mine\.py.*absent_library"):
        Scorer([f"{tmp_path}/mine.py:score"])


def test_a_function_of_the_training_script_is_not_named_for_import(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "from rewards.function_lookup import name_for_config\ndef score(): ...\nprint(name_for_config(score))"
    )
    assert subprocess.check_output([sys.executable, script], text=True).strip() == "None"
