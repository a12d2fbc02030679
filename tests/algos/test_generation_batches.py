"""Generations that feed several steps, and steps that take several generations."""

from dataclasses import dataclass, replace

import pytest
import torch
from datasets import Dataset

from algos import DPO, GRPO, PPO, RLOO, ReMax
from sharding import UserError
from tests import plain, tiny
from tests.algos.test_against_trl import in_trl, trl
from tests.checkpoints.test_resume import layout
from tests.checkpoints.tools import MOVING, outcome, trained

PAIRS = [*tiny.PAIRS, tiny.PAIRS[0] | {"prompt": "A seventh"}]
ROWS = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in PAIRS]
SAMPLING = {"num_generations": 4, "max_completion_length": 6}


def trls_sizes(batch_size, accumulation, **others):
    return {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation} | others


def recording(algorithm, monkeypatch):
    """The samples of each update, as (prompt, completion)."""
    steps = []
    original = algorithm.step_statistics

    def step_statistics(self, groups, forward):
        steps.append([(group.prompt_ids, sample.ids) for group in groups for sample in group.completions])
        return original(self, groups, forward)

    monkeypatch.setattr(algorithm, "step_statistics", step_statistics)
    return steps


def trl_on_our_samples(name, ours, our_steps, model_dir, config, monkeypatch):
    """TRL draws its own rows, gets our samples for them, and shuffles a generation as we did."""
    samples = list(ours.samples)
    order = [sample for step in our_steps for sample in step]
    generation = []

    class OnOurTokens(getattr(trl, f"{name}Trainer")):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            taken = [samples.pop(0) for _ in prompt_ids]
            assert prompt_ids == [sample["prompt_ids"] for sample in taken]
            generation[:] = [(sample["prompt_ids"], sample["completion_ids"]) for sample in taken]
            ids = [sample["completion_ids"] for sample in taken]
            return (ids, None, None) if name == "GRPO" else ids

    def shuffle_as_we_did(batch):
        first_pass = order[: len(generation)]
        del order[: len(generation) * config.num_iterations]
        indices = []
        for sample in first_pass:
            indices.append(generation.index(sample))
            generation[indices[-1]] = None
        return trl.trainer.utils.permute_sequence_dict(batch, torch.tensor(indices))

    monkeypatch.setattr(f"trl.trainer.{name.lower()}_trainer.shuffle_sequence_dict", shuffle_as_we_did)
    trainer = OnOurTokens(str(model_dir), tiny.spread_reward, config, Dataset.from_list(ROWS))
    trainer.train()
    assert samples == []
    return trainer


@pytest.mark.parametrize(
    ("algorithm", "sizes", "settings", "step_sizes"),
    [
        (GRPO, trls_sizes(4, 2), {}, [8] * 3),
        (GRPO, trls_sizes(2, 2, steps_per_generation=6), {"beta": 0.3, "epsilon": 0.02}, [4] * 6),
        (
            GRPO,
            trls_sizes(2, 2, steps_per_generation=6),
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "num_iterations": 2},
            [4] * 12,
        ),
        (GRPO, trls_sizes(1, 2, generation_batch_size=4), {}, [2] * 14),
        (GRPO, trls_sizes(4, 3, steps_per_generation=1), {"scale_rewards": "batch"}, [12, 12, 4]),
        (GRPO, trls_sizes(4, 4, steps_per_generation=2), {"num_iterations": 2}, [16] * 3),
        (RLOO, trls_sizes(2, 2, generation_batch_size=12), {"epsilon": 0.02}, [4] * 6),
    ],
    ids=["last rows", "split", "split twice", "half a group", "joined", "two passes in a step", "rloo"],
)
def test_steps_rows_rates_and_updates_are_trls(
    run, model_dir, tmp_path, monkeypatch, algorithm, sizes, settings, step_sizes
):
    common = sizes | {"max_steps": -1, "num_train_epochs": 2, "lr_scheduler_type": "cosine", "warmup_steps": 0.2}
    common |= {"learning_rate": 0.01, "shuffle_dataset": True, "seed": 5}
    steps = recording(algorithm, monkeypatch)
    ours = run(algorithm(**SAMPLING, **settings), dataset=ROWS, prompts_per_step=None, data_seed=5, **common)
    assert [len(step) for step in steps] == step_sizes * 2

    name = algorithm.__name__
    config = getattr(trl, f"{name}Config")(**in_trl(tmp_path, **common, **SAMPLING, **settings))
    trainer = trl_on_our_samples(name, ours, steps, model_dir, config, monkeypatch)
    theirs = trainer.state.log_history[:-1]
    assert [row["learning_rate"] for row in ours.metrics] == [row["learning_rate"] for row in theirs]
    assert [row["grad_norm"] for row in ours.metrics] == pytest.approx([row["grad_norm"] for row in theirs], rel=2e-3)
    start = plain.weights(tiny.make_model())
    assert plain.relative_error(ours.weights - start, plain.weights(trainer.model) - start) < 1e-3


@pytest.mark.parametrize(("drop_last", "step_sizes"), [(False, [4, 3]), (True, [4, 2])])
def test_given_rows_are_shuffled_and_dropped_as_in_trl(run, model_dir, tmp_path, monkeypatch, drop_last, step_sizes):
    common = trls_sizes(2, 2, max_steps=-1, num_train_epochs=2, data_seed=3, dataloader_drop_last=drop_last)
    steps = recording(DPO, monkeypatch)
    run(DPO(), dataset=PAIRS, prompts_per_step=None, prompt_format="plain", shuffle_dataset=True, **common)
    assert [len(step) // 2 for step in steps] == step_sizes * 2

    config = trl.DPOConfig(**in_trl(tmp_path, **common))
    trainer = trl.DPOTrainer(str(model_dir), args=config, train_dataset=Dataset.from_list(PAIRS))
    drawn = []
    collate = trainer.data_collator
    trainer.data_collator = lambda rows: drawn.extend(row["prompt_ids"] for row in rows) or collate(rows)
    trainer.train()
    assert trainer.state.global_step == len(steps)
    assert drawn == [prompt for step in steps for prompt, _ in step[::2]]


def test_rows_that_fill_no_generation_can_be_kept_and_a_tiny_data_set_is(run, monkeypatch, caplog):
    steps = recording(GRPO, monkeypatch)
    sizes = {"prompts_per_step": 1, "steps_per_generation": 4, "max_steps": -1, "num_train_epochs": 1}
    run(GRPO(**SAMPLING), dataset=ROWS, **sizes)
    assert "skips its last 3 of 7 rows" in caplog.text
    run(GRPO(**SAMPLING), dataset=ROWS, dataloader_drop_last=False, **sizes)
    run(GRPO(**SAMPLING), dataset=ROWS[:2], **sizes)
    assert [len(step) for step in steps] == [4] * (4 + 7 + 2)


# Steps of 5 completions from generations of 9, so that steps straddle both passes and generations.
STRADDLING = {"prompts_per_step": None, "completions_per_step": 5, "generation_batch_size": 9}
TWICE = {"num_generations": 3, "num_iterations": 2, "max_completion_length": 6, "beta": 0.1}


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (GRPO(**TWICE), MOVING),
        (GRPO(**TWICE | {"beta": 0.0}), {"rollout": "examples.engine:SecondCopy", "max_staleness": 1}),
        (PPO(**TWICE), {}),
    ],
    ids=["moving reference", "sampled ahead", "critic"],
)
def test_a_resume_amid_a_generation_is_exact(model_dir, tmp_path, monkeypatch, algorithm, settings):
    monkeypatch.setattr("examples.engine.SecondCopy.remote", True)
    settings = settings | STRADDLING | {"save_steps": 1, "max_steps": 6, "eval_steps": 6}
    trained(algorithm, model_dir, tmp_path / "whole", **settings)
    for step in (1, 4):
        start = tmp_path / f"whole/checkpoint-{step}"
        trained(algorithm, model_dir, tmp_path / f"{step}", resume_from_checkpoint=start, **settings)
        assert outcome(tmp_path / f"{step}") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("sharding", ["fsdp2", "zero3"])
def test_the_layout_changes_only_rounding(two_ranks, model_dir, tmp_path, sharding):
    algorithm = GRPO(**TWICE, epsilon=0.02)
    settings = STRADDLING | {"save_steps": 1, "max_steps": 5, "eval_steps": 5}
    trained(algorithm, model_dir, tmp_path / "alone", **settings)
    sharded = settings | layout(tmp_path, sharding) | {"max_tokens_per_microbatch": 40}
    two_ranks(lambda: trained(algorithm, model_dir, tmp_path / "sharded", **sharded).metrics)
    start = tmp_path / "sharded/checkpoint-1"
    two_ranks(
        lambda: trained(algorithm, model_dir, tmp_path / "resumed", resume_from_checkpoint=start, **sharded).metrics
    )

    found = outcome(tmp_path / "sharded")
    expected = outcome(tmp_path / "alone")
    assert outcome(tmp_path / "resumed") == found
    assert found["samples"] == expected["samples"]
    torch.testing.assert_close(found["weights"], expected["weights"], rtol=0, atol=1e-5)


def test_a_samplers_gap_is_measured_before_the_weights_move(run):
    ours = run(
        GRPO(**SAMPLING), rollout="examples.engine:SecondCopy", prompts_per_step=1, steps_per_generation=3, max_steps=3
    )
    assert max(row["sampling/sampling_logp_difference/max"] for row in ours.metrics) < 1e-3
    assert ours.metrics[-1]["clip_ratio/region_mean"] > 0


@dataclass(kw_only=True)
class InWholeGroups(GRPO):
    whole_groups = True


def test_whole_groups_stay_whole(run, monkeypatch):
    steps = recording(GRPO, monkeypatch)
    run(InWholeGroups(**SAMPLING), prompts_per_step=1, steps_per_generation=3, max_steps=3)
    assert [(len(step), len({tuple(prompt) for prompt, _ in step})) for step in steps] == [(4, 1)] * 3


def test_a_loss_that_is_not_made_for_reuse_gets_a_warning(run, caplog):
    run(replace(ReMax(), num_generations=2), prompts_per_step=1, steps_per_generation=2)
    assert "the later ones are off-policy" in caplog.text


@pytest.mark.parametrize(
    ("algorithm", "sizes", "message"),
    [
        (GRPO(), {"generation_batch_size": 12}, "no multiple of --num_generations 8"),
        (GRPO(), {"generation_batch_size": 16, "steps_per_generation": 2}, "contradicts"),
        (GRPO(), {"completions_per_step": 4}, "and so does --completions_per_step"),
        (GRPO(), {"prompts_per_step": None, "completions_per_step": 4}, "with no --generation_batch_size"),
        (GRPO(), {"steps_per_generation": 10**6}, "over the limit"),
        (InWholeGroups(), trls_sizes(4, 1, prompts_per_step=None, generation_batch_size=8), "keeps each group"),
        (DPO(), {"steps_per_generation": 2}, "for an algorithm that samples"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(run, algorithm, sizes, message):
    with pytest.raises(UserError, match=message):
        run(algorithm, **sizes)
