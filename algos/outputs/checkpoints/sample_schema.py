"""How groups and completions are stored in a checkpoint's state.json. The rules in `state_schema.py` apply."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rollout import Completion, Episode, Group
from sharding import Ranks, UserError

Json = dict[str, Any]

# Each table maps a key in the file to the field that holds its value.
COMPLETION_KEYS = {
    "ids": "ids",
    "mask": "mask",
    "finished": "finished",
    "text": "text",
    "reward": "reward",
    "scores": "scores",
    "extras": "extras",
    "advantage": "advantage",
    "sampling_logps": "sampling_logps",
    "untempered": "untempered",
    "sampled_ahead": "sampled_ahead",
}
# Tensors, stored as lists or null. Only the rank that has trained on a completion has them.
COMPLETION_TENSOR_KEYS = {"old_logps": "old_logps", "ref_logps": "ref_logps", "gap": "gap"}
# These are written only where they have a value, so a file may lack them.
OPTIONAL_GROUP_KEYS = {"columns": "columns"}
OPTIONAL_COMPLETION_KEYS = {
    "token_advantages": "token_advantages",
    "token_data": "token_data",
    "at_other_temperature": "at_other_temperature",
    "episode": "episode",  # nested
    "policy_version": "policy_version",
}
EPISODE_KEYS = {
    "prompt": "prompt",
    "messages": "messages",
    "ending": "ending",
    "error": "error",
    "rewards": "rewards",
    "turns": "turns",
    "sampled_tokens": "sampled_tokens",
    "opening_tokens": "opening_tokens",
    "tool_calls": "tool_calls",
    "tool_errors": "tool_errors",
    "cut_observations": "cut_observations",
}


def groups_to_json(groups: Sequence[Group], ranks: Ranks, with_columns: bool) -> list[Json]:
    """The `groups`, with what any rank knows of them. Every rank calls it at once."""
    by_rank = ranks.gather([_group_to_json(group, with_columns) for group in groups])
    return [_merge_group(versions) for versions in zip(*by_rank, strict=True)]


def require_storable_columns(groups: Sequence[Group]) -> None:
    """Refuse columns that would not come back from state.json as they are, such as dates, tuples or bytes."""
    for group in groups:
        for name, value in group.columns.items():
            if repr(json.loads(json.dumps(value, default=lambda _: None))) != repr(value):
                raise UserError(
                    f"The column {name!r} of {group.where} is not plain JSON, so a checkpoint between the updates on "
                    "one batch could not hold it for batch.columns. Convert or drop it in `encode`."
                )


def dump_keys(source: Any, keys: Mapping[str, str]) -> Json:
    return {key: getattr(source, field) for key, field in keys.items()}


def load_keys(stored: Json, keys: Mapping[str, str]) -> dict[str, Any]:
    return {field: stored[key] for key, field in keys.items()}


def dump_optional(source: Any, keys: Mapping[str, str]) -> Json:
    return {key: value for key, value in dump_keys(source, keys).items() if value}


def load_optional(stored: Json, keys: Mapping[str, str]) -> dict[str, Any]:
    return {field: stored[key] for key, field in keys.items() if key in stored}


def completion_to_json(completion: Completion) -> Json:
    stored = dump_keys(completion, COMPLETION_KEYS) | dump_keys(completion, COMPLETION_TENSOR_KEYS)
    stored |= dump_optional(completion, OPTIONAL_COMPLETION_KEYS)
    if completion.policy_version is not None:  # 0 is a value too
        stored["policy_version"] = completion.policy_version
    if completion.episode:
        stored["episode"] = dump_keys(completion.episode, EPISODE_KEYS)
    # An algorithm may have put a tensor into any field.
    return {key: value.tolist() if isinstance(value, torch.Tensor) else value for key, value in stored.items()}


def completion_from_json(stored: Json) -> Completion:
    lists = load_keys(stored, COMPLETION_TENSOR_KEYS)
    tensors: dict[str, Any] = {field: torch.tensor(values) for field, values in lists.items() if values is not None}
    optional = load_optional(stored, OPTIONAL_COMPLETION_KEYS)
    if "episode" in optional:
        optional["episode"] = Episode(**load_keys(optional["episode"], EPISODE_KEYS))
    return Completion(**load_keys(stored, COMPLETION_KEYS), **optional, **tensors)


def _group_to_json(group: Group, with_columns: bool) -> Json:
    completions = [completion_to_json(completion) for completion in group.completions]
    stored = {"prompt_ids": group.prompt_ids, "completions": completions}
    return stored | dump_optional(group, OPTIONAL_GROUP_KEYS) if with_columns else stored


def group_from_json(stored: Json) -> Group:
    completions = [completion_from_json(completion) for completion in stored["completions"]]
    return Group(stored["prompt_ids"], completions, **load_optional(stored, OPTIONAL_GROUP_KEYS))


def _merge_group(versions: tuple[Json, ...]) -> Json:
    """One group from each rank's version of it, with every completion's tensors from the rank that has them."""
    merged, *others = versions
    for other in others:
        for completion, theirs in zip(merged["completions"], other["completions"], strict=True):
            completion.update({key: theirs[key] for key in COMPLETION_TENSOR_KEYS if theirs[key] is not None})
    return merged
