"""The schema of a checkpoint's state.json.

Every key is spelled out here, so renaming a field changes no file. A new field is stored only once it is listed here.
Changing or removing a key needs a new format version, and a migration that reads the old one.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from algos.outputs.checkpoints.sample_schema import (
    Json,
    completion_to_json,
    dump_keys,
    dump_optional,
    group_from_json,
    groups_to_json,
    load_keys,
    load_optional,
)
from algos.outputs.checkpoints.trainer_state import SavedBatch, TrainerState
from rollout import Request, Sampling
from sharding import Ranks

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
}  # and "groups", "in_flight" and "generators", which are nested
# These are written only where they have a value, so a file may lack them.
OPTIONAL_STATE_KEYS = {
    "critic_updates": "critic_updates",
    "origin": "origin",
    "plug_ins": "plug_ins",
    "reserved": "rows_reserved",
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
    """The contents of state.json, gathered from all ranks, and complete in rank 0. Every rank calls it at once."""
    nested = {
        "groups": groups_to_json(state.groups, ranks, with_columns),
        "in_flight": [_batch_to_json(batch, ranks) for batch in state.in_flight],
        "generators": ranks.gather(state.rng_states),
    }
    plug_ins: dict[str, list[Any]] = {}
    for of_rank in ranks.gather(state.plug_ins):
        for name, copies in of_rank.items():
            plug_ins.setdefault(name, []).extend(copies)
    state = replace(state, plug_ins=plug_ins)
    return dump_keys(state, STATE_KEYS) | dump_optional(state, OPTIONAL_STATE_KEYS) | nested


def state_from_json(stored: Json, rank: int) -> TrainerState:
    """The state for `rank`. A run on more ranks than were saved reuses the saved random generators in turn."""
    rng_states = stored["generators"]
    return TrainerState(
        **load_keys(stored, STATE_KEYS),
        **load_optional(stored, OPTIONAL_STATE_KEYS),
        groups=[group_from_json(group) for group in stored["groups"]],
        in_flight=[_batch_from_json(batch) for batch in _batches_in_flight(stored)],
        rng_states=rng_states[rank % len(rng_states)],
    )


def _batch_to_json(batch: SavedBatch, ranks: Ranks) -> Json:
    own_rows = {
        index: {
            "prompt_ids": group.prompt_ids,
            "completions": [completion_to_json(completion) for completion in group.completions],
            "scores": batch.scores.get(index),
        }
        for index, group in batch.groups.items()
    }
    rows = {index: row for of_rank in ranks.gather_on_first(own_rows) for index, row in of_rank.items()}
    return {
        "position": batch.position,
        "requests": [dump_keys(request, REQUEST_KEYS) for request in batch.requests],
        "sampling": dump_keys(batch.sampling, SAMPLING_KEYS),
        "rows": [rows[index] for index in sorted(rows)],
    }


def _batch_from_json(stored: Json) -> SavedBatch:
    rows = dict(enumerate(stored["rows"]))
    return SavedBatch(
        position=stored["position"],
        requests=[Request(**load_keys(request, REQUEST_KEYS)) for request in stored["requests"]],
        sampling=Sampling(**load_keys(stored["sampling"], SAMPLING_KEYS)),
        groups={index: group_from_json(row) for index, row in rows.items()},
        scores={index: row["scores"] for index, row in rows.items() if row["scores"] is not None},
    )


def _batches_in_flight(stored: Json) -> list[Json]:
    """In place of "in_flight", format 1 has "ahead": null, or one batch without scores."""
    if "in_flight" in stored:
        return stored["in_flight"]
    ahead = stored["ahead"]
    if ahead is None:
        return []
    rows = [
        {"prompt_ids": request["prompt_ids"], "completions": completions, "scores": None}
        for request, completions in zip(ahead["requests"], ahead["results"], strict=True)
    ]
    return [ahead | {"position": stored["position"], "rows": rows}]
