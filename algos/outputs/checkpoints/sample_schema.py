"""How groups and completions are stored in a checkpoint's state.json. The rules in `state_schema.py` apply."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from algos.trainer.host_scores import fetch_scores
from rollout import Completion, Episode, Group, completions_of, fetch_tokens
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
    "generation_weight": "generation_weight",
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
    """In rank 0, the `groups` with what any rank knows of them, and in the others nothing. All call it at once."""
    # What is fetched goes into copies, so rank 0 holds it only until the checkpoint is written.
    groups = [replace(group, completions=list(map(_shallow_copy, group.completions))) for group in groups]
    written = groups if ranks.rank == 0 else []
    fetch_tokens(completions_of(groups), completions_of(written), ranks)
    fetch_scores(completions_of(groups), completions_of(written), ranks)
    return [_group_to_json(group, with_columns) for group in written]


def _shallow_copy(completion: Completion) -> Completion:
    duplicate = copy.copy(completion)
    duplicate.episode = copy.copy(completion.episode)
    return duplicate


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
    completion = copy.copy(completion)  # reading its tokens makes lists of them, which the original should not keep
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
    completion = Completion(**load_keys(stored, COMPLETION_KEYS), **optional, **tensors)
    if completion.is_sampled:
        completion.compact()
    return completion


def _group_to_json(group: Group, with_columns: bool) -> Json:
    completions = [completion_to_json(completion) for completion in group.completions]
    stored = {"prompt_ids": group.prompt_ids, "completions": completions}
    return stored | dump_optional(group, OPTIONAL_GROUP_KEYS) if with_columns else stored


def group_from_json(stored: Json) -> Group:
    completions = [completion_from_json(completion) for completion in stored["completions"]]
    return Group(stored["prompt_ids"], completions, **load_optional(stored, OPTIONAL_GROUP_KEYS))
