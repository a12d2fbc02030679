"""Findings on multi-turn episodes: environments that fail, tool calls that fail, and limits that end episodes."""

from __future__ import annotations

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from algos.report.log_reader import Line, values

_MANY_FAILURES = 0.1  # of the episodes
_MANY_FAILED_CALLS = 0.25
_MOST = 0.5


def episode_findings(rows: list[Line], config: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """The text of each finding that the metrics `rows` show, by its title. Their names start with `prefix`."""

    def mean(metric: str) -> float:
        return fmean(values(rows, prefix + metric) or [0])

    episodes = mean("episodes/count")
    if not episodes:
        return {}
    found = {}

    timeouts = mean("episodes/ended/timeout")
    if timeouts > _MANY_FAILURES:
        found["Many episodes time out"] = (
            f"in {timeouts:.0%} of them a reply did not come in time. They get no reward, so nothing teaches the model "
            f"to avoid that. Raise --environment_timeout from {config.get('environment_timeout')}, or have the "
            "environment limit its own work and return an error."
        )
    errors = mean("episodes/ended/error")
    if errors > _MANY_FAILURES:
        found["The environment often fails"] = (
            f"it raised in {errors:.0%} of the episodes, which get no reward. Their errors are in completions.jsonl. "
            "If the model's text is the cause, return an observation and a low reward instead."
        )

    calls = mean("episodes/tool_calls")
    failed_calls = mean("episodes/tool_errors")
    if failed_calls > _MANY_FAILED_CALLS * calls:
        found["Many tool calls fail"] = (
            f"{failed_calls / calls:.0%} of them were malformed or raised. Read the errors in the transcripts. If the "
            "model does not know the format, fine-tune it on a few conversations with calls first."
        )
    if not calls and values(rows, prefix + "episodes/tool_calls"):
        found["No tool is called"] = (
            "tools were offered, and no episode had a call. Read the transcripts. Ask for a call in --system_prompt, "
            "or fine-tune the model on a few conversations with calls first."
        )

    out_of_turns = mean("episodes/ended/max_turns")
    if out_of_turns > _MOST:
        limits = [f"--{name}" for name in ("max_turns", "max_tool_calling_iterations") if config.get(name) is not None]
        found["Most episodes run out of turns"] = (
            f"{out_of_turns:.0%} of them reached the limit before they were done. Unless that is meant, raise "
            f"{' and '.join(limits) or '--max_turns'}."
        )
    cuts = mean("episodes/cut_observations") / episodes
    if cuts > _MOST:
        limit = "--max_observation_length and " if config.get("max_observation_length") else ""
        found["Many observations are cut"] = (
            f"{cuts:.2g} in an episode on average, and the model never sees their ends. Unless that is meant, "
            f"shorten them, or raise {limit}--max_completion_length."
        )
    return found
