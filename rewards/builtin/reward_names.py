"""The names by which `--reward_funcs` finds a built-in reward: this library's, TRL's and open-r1's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rewards.builtin import open_r1_rewards, trl_rewards
from rewards.builtin.accuracy import accuracy, exact_match
from rewards.builtin.format_and_length import length_penalty, overlong_penalty, regex_format, think_format
from sharding import UserError

RewardFunction = Callable[..., Any]


def _by_name(*functions: RewardFunction) -> dict[str, RewardFunction]:
    return {function.__name__: function for function in functions}


OWN_REWARDS = _by_name(accuracy, exact_match, regex_format, think_format, length_penalty, overlong_penalty)
_TRL_REWARDS: dict[str, RewardFunction] = {
    **_by_name(trl_rewards.accuracy_reward, trl_rewards.reasoning_accuracy_reward, trl_rewards.think_format_reward),
    "get_soft_overlong_punishment": trl_rewards.soft_overlong_punishment_reward,
    "get_repetition_penalty_reward": trl_rewards.repetition_penalty_reward,
    "get_cosine_scaled_reward": trl_rewards.cosine_scaled_reward,
}
_OPEN_R1_REWARDS = _by_name(
    open_r1_rewards.format,
    open_r1_rewards.tag_count,
    open_r1_rewards.reasoning_steps,
    open_r1_rewards.repetition_penalty,
    open_r1_rewards.cosine,
)
BUILT_IN = OWN_REWARDS | _TRL_REWARDS | _by_name(*_TRL_REWARDS.values()) | _OPEN_R1_REWARDS
NEEDS_GOLD = (accuracy, exact_match)
READS_SOLUTION = (
    trl_rewards.accuracy_reward,
    trl_rewards.reasoning_accuracy_reward,
    trl_rewards.cosine_scaled_reward,
    open_r1_rewards.cosine,
)
USES_MATH_VERIFY = (accuracy, *READS_SOLUTION)

_RUNS_CODE = "runs the completion's code in a sandbox service. Give a function that calls yours, as file.py:function."
_NOT_BUILT_IN = {
    **dict.fromkeys(["code", "binary_code", "ioi_code", "cf_code"], _RUNS_CODE),
    "code_format": "is one regular expression. Use regex_format, and give its `pattern` in --reward_kwargs.",
    "soft_overlong_punishment": "is overlong_penalty here. Give its soft_punish_cache as `buffer` in --reward_kwargs.",
    "length": (
        "compares the lengths within one rank's batch, so its scores change with the number of ranks. "
        "Use length_penalty or cosine."
    ),
}


def find_built_in(name: str) -> RewardFunction | None:
    """The built-in reward that `name` stands for, or None. It refuses those of open-r1 that are missing."""
    if name in _NOT_BUILT_IN:
        raise UserError(f"open-r1's reward {name!r} is not built in: it {_NOT_BUILT_IN[name]}")
    path = name.replace(":", ".")
    if path.startswith("trl.rewards."):
        return _TRL_REWARDS.get(path.rpartition(".")[2])
    return BUILT_IN.get(name)
