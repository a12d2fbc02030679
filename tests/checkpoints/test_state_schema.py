"""The schema of state.json leaves no field behind."""

from dataclasses import fields

import pytest

from algos.outputs.checkpoints import in_flight_schema, sample_schema, state_schema
from algos.outputs.checkpoints.trainer_state import TrainerState
from rollout import Completion, Episode, Request, Sampling

STORED_FIELDS = {
    TrainerState: {
        *state_schema.STATE_KEYS.values(),
        *state_schema.OPTIONAL_STATE_KEYS.values(),
        "groups",
        "in_flight",
        "rng_states",
    },
    Completion: {
        *sample_schema.COMPLETION_KEYS.values(),
        *sample_schema.COMPLETION_TENSOR_KEYS.values(),
        *sample_schema.OPTIONAL_COMPLETION_KEYS.values(),
    },
    Episode: set(sample_schema.EPISODE_KEYS.values()),
    Request: set(in_flight_schema.REQUEST_KEYS.values()),
    Sampling: set(in_flight_schema.SAMPLING_KEYS.values()),
}


@pytest.mark.parametrize("stored", STORED_FIELDS, ids=lambda stored: stored.__name__)
def test_every_field_has_a_key(stored):
    assert {field.name for field in fields(stored)} == STORED_FIELDS[stored]
