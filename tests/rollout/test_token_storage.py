"""A sample holds arrays, and still behaves as the released dataclass of lists."""

import copy
import json
import math
import pickle
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch

from algos import GRPO
from algos.outputs.checkpoints.sample_schema import completion_from_json, completion_to_json
from rollout import Completion
from tests import tiny

LISTS = {"ids": [7, 150_000, 9], "mask": [True, False, True], "sampling_logps": [-0.5, 0.0, -1.25]}


def lists_in(completion):
    return vars(completion).keys() & LISTS.keys()


@pytest.fixture
def sample():
    completion = Completion(**copy.deepcopy(LISTS), text="abc")
    completion.compact()
    assert not lists_in(completion)
    return completion


def test_its_fields_are_lists_of_python_values(sample):
    assert sample.ids + [1] == [7, 150_000, 9, 1]  # noqa: RUF005
    assert json.dumps({name: getattr(sample, name) for name in LISTS}) == json.dumps(LISTS)
    assert torch.tensor(sample.ids).dtype == torch.int64
    assert sample.ids is sample.ids


def test_a_list_that_has_been_read_is_the_truth(sample):
    earlier_hash = sample.ids_hash
    sample.ids.append(4)
    sample.sampling_logps.append(math.nan)
    sample.mask[0] = False
    sample.mask += [False]
    for _ in range(2):
        assert (sample.length, sample.trained_tokens, sample.has_finite_logps) == (4, 1, False)
        assert sample.ids_array.tolist() == [7, 150_000, 9, 4]
        assert sample.mask_array.tolist() == [False, False, True, False]
        assert sample.ids_hash == Completion([7, 150_000, 9, 4]).ids_hash != earlier_hash
        sample.compact()


@pytest.mark.parametrize("is_read_first", [False, True])
def test_masking_out_and_masking_in_again(sample, is_read_first):
    if is_read_first:
        assert any(sample.mask)
    sample.mask_out()
    assert (sample.trained_tokens, sample.mask_array.any(), sample.mask) == (0, False, [False] * 3)
    sample.mask = [True] * 3
    assert sample.trained_tokens == 3


@pytest.mark.parametrize(
    "duplicate",
    [
        replace,
        copy.copy,
        copy.deepcopy,
        Completion.copy,
        lambda sample: pickle.loads(pickle.dumps(sample)),
        lambda sample: Completion(**asdict(sample)),
        lambda sample: completion_from_json(json.loads(json.dumps(completion_to_json(sample)))),
    ],
)
def test_a_duplicate_has_its_values_and_its_own_mask(sample, duplicate):
    other = duplicate(sample)
    assert repr(other) == repr(Completion(**LISTS, text="abc"))
    other.mask_out()
    assert sample.mask == LISTS["mask"]


def test_a_copy_shares_nothing_that_can_be_changed(sample):
    sample.extras["notes"] = []
    assert sample.ids
    other = sample.copy()
    other.ids.append(1)
    other.extras["notes"].append(1)
    assert (sample.ids, sample.extras) == (LISTS["ids"], {"notes": []})
    with pytest.raises(ValueError, match="read-only"):
        other.mask_array[0] = False


@pytest.mark.parametrize(("logp", "dtype"), [(-0.1, np.float64), (float(np.float32(-0.1)), np.float32)])
def test_no_log_prob_is_rounded(logp, dtype):
    completion = Completion([1], sampling_logps=[logp])
    completion.compact()
    assert completion.sampling_logps_array.dtype == dtype
    assert completion.sampling_logps == [logp]


def test_a_whole_step_and_its_checkpoint_make_no_lists(run):
    seen = []

    class Watched(GRPO):
        def loss(self, batch):
            assert batch.ids.shape == batch.sampling_logps.shape
            seen.extend(batch.completions)
            return super().loss(batch)

    algorithm = Watched(beta=0.1, num_iterations=2, mask_truncated_completions=True)
    run(algorithm, model=tiny.make_model(), rollout="examples.engine:SecondCopy", save_steps=1)
    assert seen
    assert not any(map(lists_in, seen))
