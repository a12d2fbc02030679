"""A reward that is down is waited for, and no update is made without it."""

import io
import os
import time
from contextlib import closing
from urllib.error import HTTPError

import pytest
import torch
from rewards.attempts import Attempts, Progress

from algos import GRPO
from rewards import Scorer
from sharding import UserError
from tests import tiny
from tests.checkpoints.tools import outcome, steps_kept, trained

ALGORITHM = GRPO(num_generations=3, max_completion_length=6)
BATCH = [Attempts("a?", {}, [str(8 * row + n) for n in range(8)], [[1]] * 8, f"row {row}") for row in range(32)]


def too_many_requests():
    return HTTPError("http://127.0.0.1/judge", 429, "Too Many Requests", {}, io.BytesIO())


class Judge:
    """It raises `error()` whenever `is_down(completions, step)`, and counts those calls."""

    def __init__(self, is_down, error=too_many_requests):
        self.is_down = is_down
        self.error = error
        self.refused = 0

    def __call__(self, completions, trainer_state):
        if self.is_down(completions, trainer_state.global_step):
            self.refused += 1
            raise self.error()
        return [sum(map(ord, str(completion))) % 7 for completion in completions]


def for_a_moment(in_step):
    """An outage that begins with that step's first call, and is over before a first pause is."""
    began = []

    def is_down(_, step):
        if step == in_step and not began:
            began.append(time.monotonic())
        return bool(began) and time.monotonic() < began[0] + 0.8

    return is_down


def never(*_):
    return False


def rewards_in(scorer, step=0):
    return [score.reward for row in scorer.score(BATCH, Progress(step)).by_row for score in row]


@pytest.mark.parametrize(
    ("step", "error"),
    [(0, too_many_requests), (1, too_many_requests), (1, lambda: KeyError("choices"))],
    ids=["from the start", "later", "as another error"],
)
def test_a_rate_limit_is_waited_out_with_few_calls(step, error):
    judge = Judge(for_a_moment(step), error)
    expected = rewards_in(Scorer([Judge(never)]))
    with closing(Scorer([judge])) as scorer:
        assert [rewards_in(scorer, number) for number in range(2)] == [expected] * 2
    assert judge.refused <= 4


def test_a_run_that_waited_is_the_run_without_the_outage(run):
    settings = {"max_steps": 3, "learning_rate": 0.02}
    whole = run(ALGORITHM, reward_funcs=[Judge(never), tiny.spread_reward], **settings)
    waited = run(ALGORITHM, reward_funcs=[Judge(for_a_moment(1)), tiny.spread_reward], **settings)
    assert waited.samples == whole.samples
    assert torch.equal(waited.weights, whole.weights)


def test_no_update_is_made_from_the_other_rewards_alone(run, tmp_path):
    """Two of the second step's three rows break the judge."""

    def judge(prompts):
        assert not {"What is 1 + 1 + 1 + 3?", "What is 1 + 1 + 1 + 1 + 4?"} & set(prompts), "too long to judge"
        return [1] * len(prompts)

    with pytest.raises(UserError, match=r"(?s)judge failed for 6 of 9 completions.*too long to judge"):
        run(ALGORITHM, reward_funcs=[judge, tiny.spread_reward], max_steps=2, output_dir=tmp_path)
    assert steps_kept(tmp_path) == [1]


@pytest.mark.parametrize("during", ["step", "evaluation"])
def test_a_long_outage_stops_the_run_and_the_resume_is_the_run_without_it(model_dir, tmp_path, during):
    def train(folder, is_down):
        rewards = [Judge(is_down), tiny.spread_reward]
        settings = {"max_steps": 5, "save_steps": 0, "reward_retry_seconds": 0.1, "resume_from_checkpoint": True}
        trained(ALGORITHM, model_dir, tmp_path / folder, reward_funcs=rewards, **settings)

    done = 3 if during == "step" else 2
    with pytest.raises(UserError, match=r"(?s)Judge has stopped working.*--reward_retry_seconds.*429"):
        train("broken", lambda _, step: step == done)
    assert steps_kept(tmp_path / "broken") == [done]
    train("broken", never)
    train("whole", never)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


def test_an_outage_in_one_rank_stops_both_although_it_has_the_fewer_rows(two_ranks, model_dir, tmp_path):
    def work():
        judge = Judge(lambda _, step: step == 1 and os.environ["RANK"] == "0")
        settings = {"prompts_per_step": 3, "eval_fraction": 0, "eval_steps": None, "reward_retry_seconds": 0.1}
        trained(ALGORITHM, model_dir, tmp_path, reward_funcs=[judge], **settings)

    assert ["has stopped working" in str(error) for error in two_ranks.outcomes(work)] == [True, True]
    assert steps_kept(tmp_path) == [1]


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between retries, on a clock that only they move."""
    taken = []
    monkeypatch.setattr("rewards.runners.retries._BatchRetries._pause", lambda _, seconds: taken.append(seconds))
    monkeypatch.setattr("rewards.runners.retries.time", type("Clock", (), {"monotonic": lambda: sum(taken)}))
    return taken


@pytest.mark.parametrize(
    ("step", "error", "expected"),
    [
        (0, too_many_requests, [1, 2, 4, 8, *[15] * 7]),
        (1, lambda: ConnectionResetError(104), [1, 2, 4, 8, *[15] * 7]),
        (1, lambda: ExceptionGroup("tasks", [TimeoutError()]), [1, 2, 4, 8, *[15] * 7]),
        (1, lambda: RuntimeError("unexplained"), [1, 2, 4, 8]),
        (0, lambda: NameError("name 'timeout' is not defined"), []),
    ],
    ids=["429", "connection", "in a task group", "perhaps a bug", "a bug"],
)
def test_the_wait_grows_and_depends_on_the_error(pauses, step, error, expected):
    judge = Judge(lambda _, now: now == step, error)
    with closing(Scorer([judge])) as scorer, pytest.raises(UserError, match="Traceback"):
        for number in range(2):
            rewards_in(scorer, number)
    assert pauses == expected
    assert judge.refused < 40


def test_completions_that_break_a_working_reward_cost_no_pause_and_no_other_score(pauses):
    broken = {str(number) for number in [*range(24), *range(30, 256, 8)]}  # three whole rows, and one of each other
    judge = Judge(lambda completions, _: bool(broken & set(completions)), ValueError)
    found = rewards_in(Scorer([judge]))
    assert {str(number) for number, reward in enumerate(found) if reward is None} == broken
    assert pauses == []


def test_a_quota_below_the_batch_size_loses_no_score(pauses):
    """The judge takes 100 completions in each minute, and a call that goes over has used them up."""
    used = {}

    def is_down(completions, _):
        minute = sum(pauses) // 60
        used[minute] = used.get(minute, 0) + len(completions)
        return used[minute] > 100

    assert rewards_in(Scorer([Judge(is_down)])) == rewards_in(Scorer([Judge(never)]))
