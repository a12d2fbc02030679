"""Episodes in the metrics, the logs, the findings and the report."""

import pytest

from algos.report.findings import FindingDetector
from algos.trainer.episode_metrics import describe_episodes
from rollout import ChatContext, Completion, Episode, Group


def episode(tokens=1, **fields):
    return Completion([5] * tokens, episode=Episode(**{"turns": 1, "sampled_tokens": 1} | fields))


def test_the_metrics_count_failed_and_greedy_episodes_too():
    samples = [
        episode(20, turns=3, sampled_tokens=8, opening_tokens=2, tool_calls=4, tool_errors=1, cut_observations=2),
        episode(9, turns=2, sampled_tokens=5, tool_calls=1, tool_errors=1, ending="max_turns"),
        episode(turns=0, sampled_tokens=0, ending="error"),
    ]
    assert describe_episodes([Group([1], samples, greedy=episode(50, ending="timeout"))]) == {
        "episodes/count": 4,
        "episodes/mean_turns": 1.5,
        "episodes/max_turns": 3,
        "episodes/mean_observation_tokens": 7,
        "episodes/cut_observations": 2,
        "episodes/timeouts": 1,
        "episodes/errors": 1,
        "episodes/ended/done": 0.25,
        "episodes/ended/max_turns": 0.25,
        "episodes/ended/max_length": 0,
        "episodes/ended/timeout": 0.25,
        "episodes/ended/error": 0.25,
        "episodes/tool_calls": 5,
        "episodes/tool_errors": 2,
        "tools/call_frequency": 1.25,
        "tools/failure_frequency": 0.4,
    }


def test_only_a_run_with_tools_has_their_metrics():
    assert describe_episodes([Group([1], [Completion([5])])]) == {}
    assert "tools/call_frequency" not in describe_episodes([Group([1], [episode()], chat=ChatContext([], [], {}))])
    unused = describe_episodes([Group([1], [episode()], chat=ChatContext([], [{"name": "f"}], {}))])
    assert unused["tools/call_frequency"] == unused["tools/failure_frequency"] == 0


@pytest.mark.parametrize("only_evaluates", [False, True])
@pytest.mark.parametrize(
    ("fields", "title", "remedy"),
    [
        ({}, None, ""),
        ({"ending": "timeout"}, "Many episodes time out", "--environment_timeout from 7"),
        ({"ending": "error"}, "The environment often fails", "completions.jsonl"),
        ({"tool_errors": 1}, "Many tool calls fail", "100% of them"),
        ({"tool_calls": 0}, "No tool is called", "--system_prompt"),
        ({"ending": "max_turns"}, "Most episodes run out of turns", "raise --max_tool_calling_iterations."),
        ({"cut_observations": 1}, "Many observations are cut", "raise --max_completion_length"),
    ],
)
def test_findings(fields, title, remedy, only_evaluates):
    group = Group([1], [episode(**{"tool_calls": 1} | fields)], chat=ChatContext([], [{"name": "f"}], {}))
    metrics = describe_episodes([group])
    rows = [{"step": step} | metrics for step in (1, 2)]
    if only_evaluates:
        rows = [{"step": 0, "eval_runtime": 1} | {f"eval_{name}": value for name, value in metrics.items()}]
    config = {"environment_timeout": 7, "max_tool_calling_iterations": 2}
    found = FindingDetector(config, 0 if only_evaluates else 2, rows).found
    assert list(found) == ([title] if title else [])
    assert not title or remedy in found[title].text
