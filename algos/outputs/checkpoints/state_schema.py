"""The schema of a checkpoint's state.json.

Every key is spelled out here or in the two other schemas, so renaming a field changes no file. A new field is stored
only once it is listed. Changing or removing a key needs a new format version, and a migration that reads the old one.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from algos.outputs.checkpoints.in_flight_schema import read_batches
from algos.outputs.checkpoints.sample_schema import (
    Json,
    dump_keys,
    dump_optional,
    group_from_json,
    groups_to_json,
    load_keys,
    load_optional,
)
from algos.outputs.checkpoints.trainer_state import TrainerState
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


def state_to_json(state: TrainerState, ranks: Ranks, with_columns: bool) -> Json:
    """The contents of state.json but for "in_flight", complete in rank 0. Every rank calls it at once."""
    nested = {
        "groups": groups_to_json(state.groups, ranks, with_columns),
        "generators": ranks.gather(state.rng_states),
    }
    plug_ins: dict[str, list[Any]] = {}
    for of_rank in ranks.gather(state.plug_ins):
        for name, copies in of_rank.items():
            plug_ins.setdefault(name, []).extend(copies)
    state = replace(state, plug_ins=plug_ins)
    return dump_keys(state, STATE_KEYS) | dump_optional(state, OPTIONAL_STATE_KEYS) | nested


def state_from_json(stored: Json, folder: Path, rank: int) -> TrainerState:
    """The state for `rank`, from the checkpoint in `folder`. Further ranks reuse the saved generators in turn."""
    rng_states = stored["generators"]
    return TrainerState(
        **load_keys(stored, STATE_KEYS),
        **load_optional(stored, OPTIONAL_STATE_KEYS),
        groups=[group_from_json(group) for group in stored["groups"]],
        in_flight=read_batches(stored, folder),
        rng_states=rng_states[rank % len(rng_states)],
    )
