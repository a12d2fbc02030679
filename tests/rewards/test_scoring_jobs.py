"""Scoring between `begin` and `finish`. Files and events, and never a clock, show that calls overlap."""

import asyncio
import json
import logging
import os
import threading
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from rewards import EpisodeInput, RewardInput, Scorer, TrainingProgress, per_group
from sharding import Ranks, RunError, UserError


def row(*texts):
    texts = [str(text) for text in texts]
    return RewardInput("a?", {"answer": 3}, texts, [np.arange(len(text), dtype=np.int32) for text in texts])


def live_row(*environments):
    episodes = [EpisodeInput([], [{"role": "assistant", "content": "3"}], {}, one) for one in environments]
    return RewardInput("a?", {"answer": 3}, ["3"] * len(episodes), [[1]] * len(episodes), episodes=episodes)


def sealed(scorer, rows, step=0, stored=None, **options):
    """A job with `rows`, which are a list, or a dict in the order of arrival."""
    job = scorer.begin(TrainingProgress(step), **{"ahead": True} | options)
    for index, one in rows.items() if isinstance(rows, dict) else enumerate(rows):
        job.add(index, one, stored and stored[index])
    job.seal()
    return job


def rewards_in(scores):
    return [[score.reward for score in of_row] for of_row in scores.by_row]


def stored_names(job):
    job.wait()
    return {name for entry in job.stored().values() for name in entry["results"]}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def numbers(completions):
    return [int(text) for text in completions]


def meeting(folder, count, is_async):
    """A reward that returns only once `count` calls have begun. Each leaves a file that names its process."""

    def has_met(completions):
        (folder / f"{os.getpid()}-{completions[0]}").touch()
        return len(list(folder.iterdir())) >= count

    def plain(completions):
        while not has_met(completions):
            time.sleep(0.01)
        return [int(text) for text in completions]

    async def judge(completions):
        while not has_met(completions):
            await asyncio.sleep(0.01)
        return [int(text) for text in completions]

    return judge if is_async else plain


def processes_in(folder):
    return {int(path.name.partition("-")[0]) for path in folder.iterdir()}


def counting_class():
    """A local class is sent to a worker by value, which saves it from importing this file and torch."""

    class Counting:
        def __init__(self):
            self.calls = 0

        def __call__(self, completions):
            self.calls += 1
            return [self.calls] * len(completions)

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    return Counting


Counting = counting_class()


def test_a_per_group_reward_starts_at_once_and_any_other_gets_the_batch_in_order():
    groups, batches = [], []

    @per_group
    def early(completions, log_metric):
        groups.append(completions)
        log_metric("first", int(completions[0]) / 7)
        return numbers(completions)

    def whole(completions, completion_ids):
        batches.append((completions, threading.current_thread()))
        assert {(type(ids), type(ids[0])) for ids in completion_ids} == {(list, int)}
        return [0] * len(completions)

    rows = [row(1, 2), row(), row(3), row(4, 5)]
    with Scorer([early, whole, "exact_match"], workers=0) as scorer:
        job = scorer.begin(TrainingProgress())
        job.add(3, rows[3])
        until(lambda: groups == [["4", "5"]])
        for index in (1, 2, 0):
            job.add(index, rows[index])
        job.seal()
        scores = scorer.finish(job)
        assert batches == [(list("12345"), threading.current_thread())]
        assert rewards_in(scores) == [[1, 2], [], [4], [4, 5]]
        assert scores == scorer.score(rows)
        with pytest.raises(UserError, match="sealed"):
            job.add(4, row(6))


def test_a_function_can_be_declared_per_group_by_name():
    def size(completions):
        return [len(completions)] * len(completions)

    with Scorer(
        [size, size, partial(per_group(lambda completions: size(completions)))], per_group=["size_2"]
    ) as scorer:
        [[first], _] = scorer.score([row(1), row(2, 3)]).by_row
    assert list(first.by_function.values()) == [3, 1, 1]
    with pytest.raises(UserError, match=r"--reward_per_group has 'sise'.*: size"):
        Scorer([size], per_group=["sise"])
    with pytest.raises(UserError, match="--reward_per_group"):
        per_group(Counting().__call__)


@pytest.mark.parametrize("workers", [0, 1])
def test_async_calls_on_groups_overlap(tmp_path, workers):
    with Scorer([per_group(meeting(tmp_path, 40, is_async=True))], workers=workers) as scorer:
        assert rewards_in(scorer.score([row(n) for n in range(40)])) == [[n] for n in range(40)]


@pytest.mark.parametrize(("is_async", "workers", "processes"), [(True, 0, 1), (True, 1, 1), (False, 1, 3)])
def test_the_calls_for_open_batches_overlap(tmp_path, is_async, workers, processes):
    with Scorer([meeting(tmp_path, 3, is_async)], workers=workers, concurrent_batches=3) as scorer:
        jobs = [sealed(scorer, [row(n), row(n + 1)]) for n in (10, 20, 30)]
        assert [rewards_in(scorer.finish(job)) for job in jobs] == [[[n], [n + 1]] for n in (10, 20, 30)]
    assert len(processes_in(tmp_path)) == processes
    assert not any(map(psutil.pid_exists, processes_in(tmp_path) - {os.getpid()}))


@pytest.mark.parametrize("how", ["crashes", "blocks the loop"])
def test_a_call_that_ends_its_worker_costs_no_other_call_its_scores(tmp_path, how):
    async def relative(completions):
        if "x" in completions:
            while not (tmp_path / "began").exists():
                await asyncio.sleep(0.01)
            (tmp_path / "ended").touch()
            os._exit(3) if how == "crashes" else time.sleep(1e6)
        if not (tmp_path / "ended").exists():
            (tmp_path / "began").touch()
            await asyncio.sleep(1e6)
        return [int(text) / len(completions) for text in completions]

    with Scorer([relative], timeout=60 if how == "crashes" else 0.7, concurrent_batches=2) as scorer:
        innocent, guilty = sealed(scorer, [row(4, 8), row(12, 16)]), sealed(scorer, [row("x")])
        scores = scorer.finish(innocent)
        assert (rewards_in(scores), scores.metrics) == ([[1, 2], [3, 4]], {"rewards/relative/failures": 0})
        assert scorer.finish(guilty, max_failures=1).by_row[0][0].failed == ("relative",)


def test_a_per_group_reward_that_is_down_is_waited_for_once(caplog):
    calls = []

    @per_group
    def judge(completions):
        calls.append(completions)
        raise ConnectionError

    with Scorer([judge], retry_seconds=0.1) as scorer, pytest.raises(UserError, match="stopped working"):
        scorer.score([row(n, n) for n in range(200)])
    assert len(calls) < 40
    assert caplog.text.count("is failing") <= 1


def test_a_per_group_reward_that_hangs_does_not_cost_its_limit_for_each_group(tmp_path):
    @per_group
    def hangs():
        (tmp_path / str(os.getpid())).touch()
        time.sleep(1e6)

    with Scorer([hangs], timeout=0.2) as scorer, pytest.raises(UserError, match="every completion"):
        scorer.score([row(n, n) for n in range(50)])
    assert len(list(tmp_path.iterdir())) <= 5


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_a_group_that_breaks_a_reward_costs_the_same_whenever_it_comes(order):
    @per_group
    def judge(completions):
        if "x" in completions:
            raise RuntimeError("500 Internal Server Error")
        return numbers(completions)

    rows = [row("x", "x"), row(1, "x", 2), row(3, 4, 5)]
    with Scorer([judge], retry_seconds=0.2) as scorer:
        scores = scorer.finish(sealed(scorer, {index: rows[index] for index in order}))
    assert rewards_in(scores) == [[None, None], [1, None, 2], [3, 4, 5]]


def test_a_state_moves_in_finish_and_is_read_while_other_calls_run(tmp_path, caplog):
    caplog.set_level(logging.INFO, "policy_zoo")
    with Scorer([Counting(), meeting(tmp_path, 3, is_async=True)], workers=1, concurrent_batches=2) as scorer:
        jobs = [sealed(scorer, [row(10)]), sealed(scorer, [row(20)])]
        until(lambda: len(list(tmp_path.iterdir())) == 2)
        assert scorer.states_of("Counting") == [{"calls": 0}]
        (tmp_path / "go").touch()
        assert [rewards_in(scorer.finish(job)) for job in jobs] == [[[11]], [[22]]]
        assert stored_names(jobs[0]) == {"judge"}
    assert caplog.text.count("does not overlap") == 1
    assert "Counting does not overlap with training, as it has a state" in caplog.text


def test_math_verify_keeps_the_main_thread_in_which_its_time_limit_works(monkeypatch):
    threads = []
    monkeypatch.setattr("rewards.builtin.trl_rewards.solutions", lambda _: threads.append(threading.get_ident()) or [])
    with Scorer(["accuracy_reward"], workers=0, concurrent_batches=2) as scorer:
        scorer.finish(sealed(scorer, [row(3)]), max_failures=1)
    assert set(threads) == {threading.get_ident()}


def test_stored_results_give_the_same_scores_without_a_call():
    calls = []

    async def judge(completions, log_metric, log_extra):
        calls.append(completions)
        log_metric("share", 1 / (len(completions) + 6))
        log_extra("note", [f"{text}!" for text in completions])
        return [None if text == "0" else int(text) / 7 for text in completions]

    rows = [row(1, "x", 3), row(), row(0, 5)]
    with Scorer([judge, "length_penalty"], workers=0, max_completion_length=3) as scorer:
        job = sealed(scorer, rows)
        scores = scorer.finish(job)
        stored = {int(index): entry for index, entry in json.loads(json.dumps(job.stored())).items()}
        calls.clear()
        resumed = sealed(scorer, rows, stored=stored)
        assert scorer.finish(resumed) == scores
        assert (calls, resumed.stored()) == ([], stored)
    assert scores.metrics["rewards/judge/failures"] == 1


@pytest.mark.parametrize("is_per_group", [False, True])
@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("stopped", RunError, "stopping"),
        ("down", UserError, "stopped working"),
        ("malformed", UserError, "not a list"),
        ("mostly fails", UserError, "2 of 3"),
    ],
)
def test_a_fault_in_the_background_is_raised_in_finish_and_not_stored(fault, error, message, is_per_group):
    async def faulty(completions):
        if fault == "stopped":
            until(good_has_run.is_set)
            scorer.stopping.set()
        if fault in ("stopped", "down"):
            raise ConnectionError
        return 1 if fault == "malformed" else numbers(completions)

    @per_group
    def good(completions):
        good_has_run.set()
        return [1] * len(completions)

    good_has_run = threading.Event()
    with Scorer([faulty, good], retry_seconds=0.05, per_group=["faulty"] if is_per_group else []) as scorer:
        job = sealed(scorer, [row(1, "x", "y")])
        assert stored_names(job) == {"good"}
        with pytest.raises(error, match=message):
            scorer.finish(job)
        assert stored_names(job) == {"good"}


def test_rewards_have_read_the_environments_when_seal_returns_even_in_a_run_that_is_stopping():
    def plain(environments):
        return [environment["value"] for environment in environments]

    async def later(environments):
        await asyncio.sleep(0.02)
        return plain(environments)

    environment = {"value": 5}
    functions = [plain, later, per_group(lambda environments: plain(environments)), Counting()]
    with Scorer(functions, has_episodes=True, concurrent_batches=2) as scorer:
        scorer.stopping.set()
        job = sealed(scorer, [live_row(environment)])
        environment.clear()
        assert stored_names(job) == {"plain", "later", "<lambda>"}
        scorer.stopping.clear()
        resumed = sealed(scorer, [live_row(None)], stored=job.stored())
        assert rewards_in(scorer.finish(resumed)) == [[16]]

        broken = sealed(scorer, [live_row({"value": "not a number"})])
        broken.wait()
        assert broken.stored() is None


def test_a_stateful_reward_cannot_read_the_environments_of_a_batch_that_is_ahead():
    class Named(Counting):
        def __call__(self, environments):
            return [0]

    class Unnamed(Counting):
        def __call__(self, **keywords):
            return list(keywords["environments"])

    with pytest.raises(UserError, match=r"Named has a state.*--max_staleness 0"):
        Scorer([Named()], has_episodes=True, concurrent_batches=2)
    with Scorer([Unnamed()], concurrent_batches=2) as scorer, pytest.raises(UserError, match="Unnamed has a state"):
        scorer.finish(sealed(scorer, [live_row(1)]))


def test_a_background_call_may_not_move_the_training_process(tmp_path):
    folder = Path.cwd()
    with Scorer([per_group(lambda: [os.chdir(tmp_path)])]) as scorer, pytest.raises(UserError, match=r"os.chdir"):
        scorer.score([row(1)])
    assert Path.cwd() == folder


@pytest.mark.parametrize("workers", [0, 1])
def test_closing_ends_the_background_calls(tmp_path, workers):
    with Scorer([meeting(tmp_path, 2, is_async=True)], workers=workers, concurrent_batches=2) as scorer:
        job = sealed(scorer, [row(1)])
        until(lambda: processes_in(tmp_path))
    assert stored_names(job) == set()
    assert not any(map(psutil.pid_exists, processes_in(tmp_path) - {os.getpid()}))


def test_ranks_exchange_only_scores_and_all_raise_one_ranks_error(two_ranks):
    class Unsendable(str):
        def __reduce__(self):
            raise AssertionError("a text was sent")

    def work():
        async def judge(completions, trainer_state):
            if trainer_state.global_step == 1 and ranks.rank == 1:
                return "nonsense"
            return [10 * int(messages[0]["content"]) + len(completions) for messages in completions]

        def episode_row(*values):
            episodes = [EpisodeInput([], [{"content": str(value)}], {"Game": value / 10}) for value in values]
            return RewardInput("a?", {}, [Unsendable()] * len(values), [[1]] * len(values), episodes=episodes)

        with Ranks(True) as ranks, Scorer([judge], environment_rewards=["Game"]) as scorer:
            scorer.attach(SimpleNamespace(ranks=ranks))
            own = [{3: episode_row(3), 0: episode_row(1, 2)}, {2: episode_row(), 1: episode_row(4)}][ranks.rank]
            whole = rewards_in(scorer.finish(sealed(scorer, own)))
            in_turns = rewards_in(scorer.finish(sealed(scorer, own, max_rows=2)))
            alone = rewards_in(scorer.finish(sealed(scorer, own if ranks.rank else {})))
            with pytest.raises(UserError, match="nonsense"):
                scorer.finish(sealed(scorer, own, step=1))
        return whole, in_turns, alone

    expected = ([[13.1, 23.2], [41.4], [], [33.3]], [[12.1, 22.2], [41.4], [], [31.3]], [[41.4], []])
    assert two_ranks(work) == [expected] * 2
