"""TRL's forms: `tools`, `environment_factory` and `max_tool_calling_iterations`."""

import json
import sqlite3

import pytest
import yaml

from algos import GRPO
from sharding import UserError
from tests import tiny
from tests.sharding.layouts import Outcome, job


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def divide(a: int, b: int) -> float:
    """Divide two numbers.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return a / b


async def shout(text: str) -> str:
    """Shout.

    Args:
        text: What to shout.
    """
    if not text:
        raise SystemExit
    return text.upper()


def results(line):
    return [message["content"] for message in line["episode"]["messages"] if message["role"] == "tool"]


@pytest.fixture
def with_tools(play):
    return lambda *script, **overrides: play(
        *script, **{"tools": [divide, shout], "reward_funcs": [tiny.spread_reward]} | overrides
    )


def test_calls_are_answered_until_a_turn_has_none(with_tools, tokenizer):
    result = with_tools(call("divide", a=6, b=3) + call("shout", text="hi"), call("divide", a=1, b=2), "It is 2.")
    line = result.samples[0]
    assert "The dividend." in tokenizer.decode(line["prompt_ids"])
    assert results(line) == ["2.0", "HI", "0.5"]
    assert line["episode"]["ending"] == "done"
    assert "</s>[user]<tool_response>0.5</tool_response></s>[assistant]It is 2.</s>" in tokenizer.decode(
        line["completion_ids"]
    )
    assert result.metrics[0]["tools/call_frequency"] == 3
    assert result.metrics[0]["tools/failure_frequency"] == 0


def test_a_failed_call_goes_back_to_the_model_and_is_counted(with_tools):
    calls = [call("divide", a=1, b=0), call("add"), call("divide", a=1), call("shout", text=""), "<tool_call>{oops"]
    result = with_tools(*calls, call("shout", text="ok"), "Done.", max_completion_length=1200)
    found = results(result.samples[0])
    assert found[:2] == ["{'error': 'division by zero'}", "{'error': 'Tool add not found.'}"]
    assert "missing 1 required" in found[2]
    assert found[3] == "{'error': 'SystemExit'}"
    assert found[4].startswith("{'error': ")
    assert found[5] == "OK"
    assert result.samples[0]["reward"] is not None
    assert result.metrics[0]["tools/failure_frequency"] == pytest.approx(5 / 6)


@pytest.mark.parametrize(
    ("limit", "answered"),
    [({"max_tool_calling_iterations": 2}, 2), ({"max_tool_calling_iterations": 0}, 0), ({"max_turns": 2}, 1)],
)
def test_calls_beyond_a_limit_are_not_run(with_tools, limit, answered):
    line = with_tools(call("shout", text="a"), **limit).samples[0]
    assert results(line) == ["A"] * answered
    assert (line["episode"]["turns"], line["episode"]["ending"]) == (answered + 1, "max_turns")


def test_with_an_environment_step_gets_the_turns_without_a_call(with_tools):
    class Judge:
        def reset(self):
            pass

        def step(self, text):
            return "", text == "2.0", True

    line = with_tools(call("divide", a=6, b=3), "2.0", environment=Judge).samples[0]
    assert line["rewards"]["Judge"] == 1


class Tally:
    """As it would be written for TRL. SQLite refuses to be used from another thread than the one that opened it."""

    made = 0

    def __init__(self):
        Tally.made += 1
        self._database = sqlite3.connect(":memory:")

    def reset(self, **row):
        self.total = 0
        self.columns = sorted(row)
        return " Count up."

    def increment(self, by: int) -> int:
        """Add to the total.

        Args:
            by: How much.
        """
        [self.total] = self._database.execute("select ? + ?", [self.total, by]).fetchone()
        return self.total

    def get_reward(self):
        return self.total


class Door:
    def reset(self):
        self.is_open = True

    def close(self, side: str) -> str:
        """Close the door.

        Args:
            side: From where.
        """
        return "Closed."


def test_a_factorys_methods_are_tools_and_its_instances_are_reused(play):
    def columns(environments, **_):
        assert all(environment.columns == ["answer", "prompt"] for environment in environments)
        return [environment.total for environment in environments]

    Tally.made = 0
    script = [call("increment", by=2), call("increment", by=3), "Done."]
    lines = play(*script, environment_factory=Tally, reward_funcs=[columns], max_steps=3).samples
    assert lines[0]["episode"]["prompt"] == [{"role": "user", "content": "What is 0? Count up."}]
    assert [line["rewards"] for line in lines] == [{"columns": 5, "Tally": 5}] * 12
    assert Tally.made == 4


def test_an_instance_with_close_stays_open_until_it_is_scored(play):
    instances = []

    class Closable(Tally):
        is_closed = False

        def __init__(self):
            instances.append(self)

        def close(self):
            self.is_closed = True

    def is_open(environments):
        return [not environment.is_closed for environment in environments]

    lines = play(environment_factory=Closable, reward_funcs=[is_open], max_steps=2).samples
    assert [line["rewards"]["is_open"] for line in lines] == [1] * 8
    assert all(instance.is_closed for instance in instances)


def test_the_column_environment_chooses_among_several_factories(play, tokenizer):
    rows = [{"environment": "tally"}, {"prompt": "Shut it.", "environment": "door"}]
    factories = {"tally": Tally, "door": Door}
    result = play(call("close", side="in"), "Done.", environment_factory=factories, dataset=rows)
    tally, _, door, _ = result.samples
    assert "increment" not in tokenizer.decode(door["prompt_ids"])
    assert results(door) == ["Closed."]
    assert results(tally) == ["{'error': 'Tool close not found.'}"]
    assert (tally["rewards"], door["rewards"]) == ({"Tally": 0}, {"Tally": None})

    stored = yaml.safe_load((result.output_dir / "config.yaml").read_text())["environment_factory"]
    assert results(play(call("close", side="in"), environment_factory=json.dumps(stored), dataset=rows).samples[2])


def test_on_two_ranks_a_reward_gets_its_own_episodes_environments(two_ranks, saved_model, tmp_path):
    class Keeper:
        def reset(self, answer):
            self.answer = answer

    def matches(environments, answer):
        return [environment.answer == gold for environment, gold in zip(environments, answer, strict=True)]

    settings = {"environment_factory": Keeper, "reward_funcs": [matches], "max_steps": 1}
    held = two_ranks(job(GRPO(num_generations=2), saved_model(), tmp_path / "run", **settings))
    assert [line["reward"] for line in Outcome(tmp_path / "run", held).samples] == [1] * 10


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": [lambda x: x]}, "cannot be described to the model"),
        ({"tools": [divide, divide]}, "2 tools are called divide"),
        ({"tools": [3]}, "A tool must be a function"),
        ({"reward_funcs": []}, "needs --reward_funcs"),
        ({"dataset": None}, "--dataset_name is missing"),
        ({"environment_factory": Door, "reward_funcs": []}, "needs a reward"),
        ({"environment_factory": {"door": Door}}, "has None as its 'environment'"),
        ({"environment_factory": "{door"}, "not valid JSON"),
        ({"environment_factory": '{"a": "a.py:A", "a": "b.py:B"}'}, "the key 'a' is given twice"),
        ({"tool_format": "template"}, "Give --tool_format text"),
    ],
)
def test_bad_settings_are_refused(with_tools, settings, message):
    with pytest.raises(UserError, match=message):
        with_tools(**settings)
