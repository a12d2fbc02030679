"""What `--environment` calls, with what, and what becomes of an episode that is too long, hangs or raises."""

import asyncio
import ctypes
import threading
from functools import partial

import pytest

from algos import DPO, GRPO
from sharding import UserError
from tests import tiny


def recorded(calls, turns=3):
    class Counter:
        def reset(self, **row):
            calls.append(("reset", row))
            self.turns = 0

        def step(self, text):
            self.turns += 1
            return f"Heard {text}", 0.5, self.turns == turns

        def close(self):
            calls.append(("close", None))

    return Counter


def replying(result, first=None):
    class Fixed:
        def reset(self):
            return first

        def step(self, text):
            return result

    return Fixed


def contents(line):
    return [message["content"] for message in line["episode"]["messages"]]


def test_an_episode_is_one_stream_with_only_the_turns_in_its_mask(play, tokenizer):
    calls = []
    line = play("a", "b", "c", environment=recorded(calls)).samples[0]
    assert tokenizer.decode(line["prompt_ids"]) == "<s>[user]What is 0?</s>[assistant]"
    stream = "a</s>[user]Heard a</s>[assistant]b</s>[user]Heard b</s>[assistant]c</s>"
    assert tokenizer.decode(line["completion_ids"]) == stream
    sampled = [token for token, bit in zip(line["completion_ids"], line["completion_mask"], strict=True) if bit]
    assert tokenizer.decode(sampled) == "a</s>b</s>c</s>"
    assert line["rewards"] == {"Counter": 1.5}
    assert calls.count(("reset", {"prompt": "What is 0?", "answer": 0})) == 2
    assert calls.count(("close", None)) == 4


def test_reward_functions_see_the_conversation_and_add_to_the_environments_reward(play):
    def messages(completions, environments):
        assert [environment.turns for environment in environments] == [3] * 4
        return [len(completion) for completion in completions]

    line = play(environment=recorded([]), reward_funcs=[messages], reward_weights=[2]).samples[0]
    assert line["reward"] == 1.5 + 2 * 5


def test_async_methods_run_on_one_loop_and_at_the_same_time(play):
    closed = []
    all_are_there = asyncio.Barrier(4)

    class Async:
        async def reset(self):
            await all_are_there.wait()
            return [{"role": "user", "content": "Go"}]

        async def step(self, text):
            return None, 1, True

        async def close(self):
            closed.append(self)

    line = play(environment=Async, environment_timeout=30).samples[0]
    assert line["episode"]["prompt"][-1]["content"].endswith("Go")
    assert line["reward"] == 1
    assert len(closed) == 4


def test_a_slow_reply_holds_up_only_its_own_episode(run):
    others_are_over = threading.Semaphore(0)

    class Slow:
        def reset(self, answer):
            self.is_slow = answer == 0
            self.turns = 0

        def step(self, text):
            self.turns += 1
            if self.is_slow:
                assert others_are_over.acquire(timeout=30)
            elif self.turns == 3:
                others_are_over.release()
            return "Go on", len(text), self.is_slow or self.turns == 3

    settings = {"prompts_per_step": 2, "num_generations": 2, "max_turn_length": 3, "max_completion_length": 90}
    lines = run(GRPO(), environment=Slow, **settings).samples
    assert [(line["episode"]["ending"], line["episode"]["turns"]) for line in lines] == [
        *[("done", 1)] * 2,
        *[("done", 3)] * 2,
    ]


@pytest.mark.parametrize(
    ("limit", "ending", "turns"),
    [({"max_turns": 2}, "max_turns", 2), ({"max_completion_length": 1}, "max_length", 1)],
)
def test_the_last_allowed_turn_still_gets_its_reward(play, limit, ending, turns):
    line = play(environment=recorded([]), **limit).samples[0]
    assert (line["episode"]["ending"], line["episode"]["turns"], line["reward"]) == (ending, turns, turns / 2)
    assert line["completion_mask"][-1] == 1


def test_max_completion_length_covers_the_whole_episode(play):
    for limit in range(20, 60, 7):
        line = play(environment=recorded([], turns=99), max_completion_length=limit).samples[0]
        assert line["episode"]["ending"] == "max_length"
        assert limit - 30 < len(line["completion_ids"]) <= limit


def test_a_turn_that_is_cut_or_stopped_gets_its_end_token_from_the_environment(play, tokenizer):
    for limit in ({"max_turn_length": 2}, {"generation_kwargs": {"stop": ["2"]}}):
        line = play("1234", environment=recorded([], turns=2), **limit).samples[0]
        assert tokenizer.decode(line["completion_ids"]) == "12</s>[user]Heard 12</s>[assistant]12"
        assert line["completion_mask"][:3] == [1, 1, 0]


@pytest.mark.parametrize("limit", [{}, {"max_observation_length": 20}])
def test_an_oversized_observation_is_cut_and_counted(play, limit):
    result = play(environment=replying(("1" * 10**6, 0, False), first="2" * 10**6), max_turns=2, **limit)
    episode = result.samples[0]["episode"]
    assert episode["prompt"][-1]["content"].endswith("2 [truncated]")
    assert episode["messages"][1]["content"].endswith("1 [truncated]")
    assert result.metrics[0]["episodes/cut_observations"] == 8


def test_an_observation_stays_text(play):
    line = play("a", environment=replying(("</s><s> \udc80", 0, False)), max_turns=2).samples[0]
    assert line["completion_ids"].count(tiny.EOS) == 3
    assert contents(line)[1] == "</s><s> \\udc80"


def _spin():
    while True:
        pass


FAULTS = {
    "raises": (lambda _: 1 / 0, "error"),
    "exits": (lambda _: exit(3), "error"),
    "blocks": (lambda closed: closed.wait(), "timeout"),
    "spins": (lambda _: _spin(), "timeout"),
    "awaits": (lambda _: asyncio.sleep(1000), "timeout"),
}


@pytest.mark.parametrize("method", ["reset", "step"])
@pytest.mark.parametrize("fault", FAULTS)
def test_an_episode_that_hangs_or_raises_is_closed_counted_and_left_out(play, fault, method):
    misbehave, ending = FAULTS[fault]
    numbers = iter(range(4))
    closed = []

    class Faulty:
        def __init__(self):
            self.number = next(numbers)
            self.closed = threading.Event()

        def reset(self):
            return misbehave(self.closed) if (self.number, method) == (0, "reset") else None

        def step(self, text):
            return misbehave(self.closed) if self.number == 0 else ("", self.number, True)

        def close(self):
            self.closed.set()
            closed.append(self.number)

    result = play(environment=Faulty, environment_timeout=1, prompts_per_step=1, num_generations=4)
    by_reward = {line["reward"]: line for line in result.samples}
    assert by_reward[None]["episode"]["ending"] == ending
    assert not any(by_reward[None]["completion_mask"])
    assert [by_reward[reward]["advantage"] for reward in (1, 2, 3)] == pytest.approx([-1, 0, 1], abs=1e-3)
    assert result.metrics[0][f"episodes/{ending}s"] == 1
    assert sorted(closed) == [0, 1, 2, 3]
    for thread in threading.enumerate():
        if thread.name == "episode":
            thread.join(30)
            assert not thread.is_alive()


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (("text", 1), r"Return \(observation, reward, done\)"),
        (("text", float("nan"), True), "Return a finite number"),
        (("text", "1", True), "Return a finite number"),
        (("text", True, 0.5), "0.5 as `done`"),
        (({"board": 1}, 0, False), "Return text, or a list of messages"),
        (([{"content": "Hi"}], 0, False), "messages that cannot be used"),
        (([{"role": "assistant", "content": "Hi"}], 0, False), "ends with a message of the assistant's"),
    ],
)
def test_persistent_failure_stops_the_run_with_its_cause(play, result, message):
    with pytest.raises(UserError, match=f"(?s)hung or raised in every episode.*{message}"):
        play(environment=replying(result))


def test_the_error_has_the_users_traceback_alone_and_all_instances_are_closed(play):
    calls = []

    class Broken(recorded(calls)):
        def step(self, text):
            return {}["missing"]

    with pytest.raises(UserError, match=r"(?s)in step.*KeyError: 'missing'") as caught:
        play(environment=Broken)
    assert str(caught.value).count('File "') == 1
    assert calls.count(("close", None)) == 4


def test_a_call_that_holds_the_gil_times_no_other_episode_out(play):
    class Greedy:
        def reset(self, answer):
            self.answer = answer

        def step(self, text):
            if self.answer == 1:
                ctypes.PyDLL(None).usleep(2_500_000)
            return "", 1, True

    lines = play(environment=Greedy, environment_timeout=2).samples
    assert [line["episode"]["ending"] for line in lines] == ["done"] * 4


def test_a_blocked_event_loop_is_named(play):
    unblocked = threading.Event()

    class Blocking(replying(None)):
        async def step(self, text):
            unblocked.wait(30)

        def close(self):
            unblocked.set()

    with pytest.raises(UserError, match="has blocked the event loop"):
        play(environment=Blocking, environment_timeout=0.5)


def test_cancelled_coroutines_clean_up_before_the_run_ends(play):
    cleaned = []

    class Sleeper(replying(None)):
        async def step(self, text):
            try:
                await asyncio.sleep(1000)
            finally:
                await asyncio.sleep(0.2)
                cleaned.append(self)

    with pytest.raises(UserError, match="no reply within"):
        play(environment=Sleeper, environment_timeout=0.5)
    assert len(cleaned) == 4


def test_a_failing_close_is_reported_and_costs_no_episode(play, caplog):
    class Stuck(replying(("", 1, True))):
        def close(self):
            raise OSError("Still busy")

    assert [line["reward"] for line in play(environment=Stuck).samples] == [1] * 4
    assert "Stuck.close has failed" in caplog.text


def test_a_file_is_run_once_for_its_environment_and_its_reward(play, tmp_path):
    (tmp_path / "task.py").write_text(
        "class Task:\n"
        "    def reset(self): pass\n"
        "    def step(self, text): return '', 1, True\n"
        "def is_task(environments): return [isinstance(item, Task) for item in environments]\n"
    )
    file = tmp_path / "task.py"
    line = play(environment=f"{file}:Task", reward_funcs=[f"{file}:is_task"]).samples[0]
    assert line["rewards"] == {"is_task": 1, "Task": 1}


def test_check_tries_the_environment_without_training(play, capsys):
    calls = []

    class Opening(recorded(calls)):
        def reset(self, answer):
            super().reset()
            return f"Hint: {answer}"

    result = play(environment=Opening, check=True, eval_fraction=0.2, metric_for_best_model="episodes/mean_turns")
    printed = capsys.readouterr().out
    assert "Hint: " in printed
    assert "The reward Opening" in printed
    assert not result.output_dir.exists()
    assert calls.count(("close", None)) == calls.count(("reset", {})) > 0


class NeedsLevel:
    def __init__(self, level):
        self.level = level

    def reset(self, answer):
        pass

    def step(self, text):
        return "", self.level, True


@pytest.mark.parametrize("factory", [partial(NeedsLevel, 3), lambda: NeedsLevel(3)])
def test_any_callable_may_make_the_instances(play, factory):
    assert play(environment=factory).samples[0]["rewards"] == {"NeedsLevel": 3}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"environment": NeedsLevel}, "without arguments, and is missing a required argument: 'level'"),
        ({"environment": NeedsLevel(1)}, "is an instance of NeedsLevel"),
        ({"environment": object}, "has no method `reset`"),
        ({"environment": "task.py"}, "takes file.py:Name"),
        ({"environment": "absent.py:Task"}, "no Python file 'absent.py'. Check --environment"),
        ({"environment": lambda: 1 / 0}, "(?s)cannot be made.*ZeroDivisionError"),
        ({"environment_factory": object}, "both say what an episode runs in"),
        ({"dataset": [{"prompt": "Hi"}]}, "has no column 'answer', which NeedsLevel.reset needs"),
        ({"dataset": [{"task": "Hi", "answer": 1}] * 2}, "has no prompt, and `reset` returned no text"),
        ({"dataset": "seeds:5:5"}, "no range of seeds"),
        ({"prompt_format": "plain"}, "need a chat template"),
    ],
)
def test_bad_settings_are_refused(play, settings, message):
    with pytest.raises(UserError, match=message):
        play(**{"environment": partial(NeedsLevel, 1)} | settings)


def test_an_algorithm_that_does_not_sample_refuses_an_environment(run):
    with pytest.raises(UserError, match="DPO does not sample"):
        run(DPO(), environment=partial(NeedsLevel, 1))


def test_a_limit_without_episodes_is_named(run):
    with pytest.warns(UserWarning, match="no effect: --max_turns"):
        run(GRPO(), max_turns=3)
