"""Losses that sort, threshold or average over the whole step do not depend on how the step is split."""

import pytest
import torch

from algos import DPO, GRPO, UserError, train
from tests import tiny

WHOLE_STEP = {"max_tokens_per_microbatch": 9999}


def first_token(completion_ids):
    return [float(ids[0]) for ids in completion_ids]


MASKS = GRPO(
    num_generations=3,
    num_iterations=2,
    loss_type="luspo",
    importance_sampling_level="sequence",
    top_entropy_quantile=0.4,
    entropy_coef=0.1,
    off_policy_mask_threshold=0.01,
    multi_objective_aggregation="normalize_then_sum",
    beta=0.1,
)
TWO_REWARDS = {"reward_funcs": [tiny.spread_reward, first_token], "reward_weights": [1, 0.3]}
HELD_OUT = {"eval_dataset": tiny.PAIRS[:3], "eval_chunk_size": 2, "eval_on_start": False}
SORTED = DPO(loss_type=["aot", "aot_unpaired"], ld_alpha=0.5)
WEIGHTED = DPO(loss_type=["sigmoid", "sft"], loss_weights=[300, 100], use_weighting=True)
REFERENCE_FREE = DPO(loss_type=["orpo", "simpo"])


@pytest.mark.parametrize(
    ("algorithm", "settings", "sharding"),
    [
        pytest.param(MASKS, TWO_REWARDS, "fsdp2", id="masks-fsdp2"),
        pytest.param(MASKS, TWO_REWARDS, "zero3", id="masks-zero3"),
        pytest.param(SORTED, HELD_OUT, "zero3", id="sorted-zero3"),
        pytest.param(WEIGHTED, HELD_OUT, "fsdp2", id="weighted-fsdp2"),
        pytest.param(REFERENCE_FREE, HELD_OUT | {"use_peft": True}, "fsdp2", id="reference-free-lora-fsdp2"),
    ],
)
def test_small_microbatches_on_two_ranks_equal_one_microbatch(on_ranks, alone, algorithm, settings, sharding):
    found = on_ranks(algorithm, sharding=sharding, **settings)
    found.assert_same(alone(algorithm, **settings, **WHOLE_STEP))


def test_a_resume_between_two_updates_on_masked_samples_is_exact(alone, on_ranks):
    whole = alone(MASKS, save_steps=1, **TWO_REWARDS)
    checkpoint = str(whole.folder / "checkpoint-1")
    resumed = on_ranks(MASKS, pool=lambda work: [work()], resume_from_checkpoint=checkpoint, **TWO_REWARDS)
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("algorithm", "metric"), [(SORTED, "loss"), (WEIGHTED, "mean_pair_weight"), (REFERENCE_FREE, "nll_loss")]
)
def test_check_knows_their_metrics(model_dir, tmp_path, algorithm, metric):
    settings = {"model": model_dir, "dataset": tiny.PAIRS, "output_dir": tmp_path, "check": True, **HELD_OUT}
    settings |= {"greater_is_better": False, "use_cpu": True}
    with pytest.raises(UserError, match=f"must be one of: .*eval_{metric}"):
        train(algorithm, metric_for_best_model="none_such", **settings)
