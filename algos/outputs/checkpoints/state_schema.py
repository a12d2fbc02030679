"""The schema of a checkpoint's state.json, in format 1.

Every key is spelled out here, so renaming a field changes no file. A new field is stored only once it is listed here.
Changing or removing a key needs a new format version, and a migration that reads the old one.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from algos.outputs.checkpoints.trainer_state import TrainerState
from rollout import Completion, Episode, Group, PrefetchedBatch, Request, Sampling
from sharding import Ranks, UserError

Json = dict[str, Any]

# Each table maps a key in the file to the field that holds its value.
STATE_KEYS = {
    "step": "step",
    "updates": "applied_updates",
    "last_update": "last_applied_step",
    "position": "rows_drawn",
    "tokens": "num_tokens",
    "metrics": "metrics",
    "collected": "group_metrics",
    "sampled_finite": "sampled_finite",
}  # and "groups", "ahead" and "generators", which are nested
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
OPTIONAL_STATE_KEYS = {"critic_updates": "critic_updates", "origin": "origin", "plug_ins": "plug_ins"}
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
REQUEST_KEYS = {"prompt_ids": "prompt_ids", "seeds": "seeds", "max_tokens": "max_tokens"}
SAMPLING_KEYS = {
    "repetition_penalty": "repetition_penalty",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
}


def state_to_json(state: TrainerState, ranks: Ranks, with_columns: bool) -> Json:
    """The contents of state.json, gathered from all ranks. Every rank calls it at once."""
    groups_by_rank = ranks.gather([_group_to_json(group, with_columns) for group in state.groups])
    nested = {
        "groups": [_merge_group(versions) for versions in zip(*groups_by_rank, strict=True)],
        "ahead": ranks.on_first(lambda: _prefetched_to_json(state.prefetched)),
        "generators": ranks.gather(state.rng_states),
    }
    plug_ins: dict[str, list[Any]] = {}
    for of_rank in ranks.gather(state.plug_ins):
        for name, copies in of_rank.items():
            plug_ins.setdefault(name, []).extend(copies)
    state = replace(state, plug_ins=plug_ins)
    return _dump(state, STATE_KEYS) | _dump_optional(state, OPTIONAL_STATE_KEYS) | nested


def state_from_json(stored: Json, rank: int) -> TrainerState:
    """The state for `rank`. A run on more ranks than were saved reuses the saved random generators in turn."""
    rng_states = stored["generators"]
    return TrainerState(
        **_load(stored, STATE_KEYS),
        **_load_optional(stored, OPTIONAL_STATE_KEYS),
        groups=[_group_from_json(group) for group in stored["groups"]],
        prefetched=_prefetched_from_json(stored["ahead"]),
        rng_states=rng_states[rank % len(rng_states)],
    )


def require_storable_columns(groups: Sequence[Group]) -> None:
    """Refuse columns that would not come back from state.json as they are, such as dates, tuples or bytes."""
    for group in groups:
        for name, value in group.columns.items():
            if repr(json.loads(json.dumps(value, default=lambda _: None))) != repr(value):
                raise UserError(
                    f"The column {name!r} of {group.where} is not plain JSON, so a checkpoint between the updates on "
                    "one batch could not hold it for batch.columns. Convert or drop it in `encode`."
                )


def _dump(source: Any, keys: Mapping[str, str]) -> Json:
    return {key: getattr(source, field) for key, field in keys.items()}


def _load(stored: Json, keys: Mapping[str, str]) -> dict[str, Any]:
    return {field: stored[key] for key, field in keys.items()}


def _dump_optional(source: Any, keys: Mapping[str, str]) -> Json:
    return {key: value for key, value in _dump(source, keys).items() if value}


def _load_optional(stored: Json, keys: Mapping[str, str]) -> dict[str, Any]:
    return {field: stored[key] for key, field in keys.items() if key in stored}


def _completion_to_json(completion: Completion) -> Json:
    stored = _dump(completion, COMPLETION_KEYS) | _dump(completion, COMPLETION_TENSOR_KEYS)
    stored |= _dump_optional(completion, OPTIONAL_COMPLETION_KEYS)
    if completion.policy_version is not None:  # 0 is a value too
        stored["policy_version"] = completion.policy_version
    if completion.episode:
        stored["episode"] = _dump(completion.episode, EPISODE_KEYS)
    # An algorithm may have put a tensor into any field.
    return {key: value.tolist() if isinstance(value, torch.Tensor) else value for key, value in stored.items()}


def _completion_from_json(stored: Json) -> Completion:
    lists = _load(stored, COMPLETION_TENSOR_KEYS)
    tensors: dict[str, Any] = {field: torch.tensor(values) for field, values in lists.items() if values is not None}
    optional = _load_optional(stored, OPTIONAL_COMPLETION_KEYS)
    if "episode" in optional:
        optional["episode"] = Episode(**_load(optional["episode"], EPISODE_KEYS))
    return Completion(**_load(stored, COMPLETION_KEYS), **optional, **tensors)


def _group_to_json(group: Group, with_columns: bool) -> Json:
    completions = [_completion_to_json(completion) for completion in group.completions]
    stored = {"prompt_ids": group.prompt_ids, "completions": completions}
    return stored | _dump_optional(group, OPTIONAL_GROUP_KEYS) if with_columns else stored


def _group_from_json(stored: Json) -> Group:
    completions = [_completion_from_json(completion) for completion in stored["completions"]]
    return Group(stored["prompt_ids"], completions, **_load_optional(stored, OPTIONAL_GROUP_KEYS))


def _merge_group(versions: tuple[Json, ...]) -> Json:
    """One group from each rank's version of it, with every completion's tensors from the rank that has them."""
    merged, *others = versions
    for other in others:
        for completion, theirs in zip(merged["completions"], other["completions"], strict=True):
            completion.update({key: theirs[key] for key in COMPLETION_TENSOR_KEYS if theirs[key] is not None})
    return merged


def _prefetched_to_json(batch: PrefetchedBatch | None) -> Json | None:
    if batch is None or batch.results.exception():  # a batch that failed is sampled again after the resume
        return None
    results = [[_completion_to_json(completion) for completion in group] for group in batch.results.result()]
    return {
        "requests": [_dump(request, REQUEST_KEYS) for request in batch.requests],
        "sampling": _dump(batch.sampling, SAMPLING_KEYS),
        "results": results,
    }


def _prefetched_from_json(stored: Json | None) -> PrefetchedBatch | None:
    if stored is None:
        return None
    requests = [Request(**_load(request, REQUEST_KEYS)) for request in stored["requests"]]
    sampling = Sampling(**_load(stored["sampling"], SAMPLING_KEYS))
    results = [[_completion_from_json(completion) for completion in group] for group in stored["results"]]
    return PrefetchedBatch.done(requests, sampling, results)
