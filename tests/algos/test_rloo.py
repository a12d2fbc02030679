"""RLOO's updates beside TRL's, and how it is told from the example of the same name."""

import pytest
from datasets import Dataset

from algos import RLOO, UserError
from algos.config.command_line import parse
from examples.rloo import RLOO as ExampleRLOO
from tests import tiny
from tests.algos.test_against_trl import RATE, STEPS, assert_same_run, in_trl


def some_unscored(completion_ids, **_):
    """Of three groups of four, one has a single score, and one lacks a score."""
    scores = tiny.spread_reward(completion_ids)
    return [None if index in (0, 1, 2, 5) else score for index, score in enumerate(scores)]


@pytest.mark.parametrize(
    ("settings", "reward"),
    [
        ({}, tiny.spread_reward),
        ({"beta": 0.0, "epsilon": 0.05, "epsilon_high": 0.4, "temperature": 0.7}, tiny.spread_reward),
        ({"normalize_advantages": True, "reward_clip_range": (0.2, 0.7)}, some_unscored),
        ({"mask_truncated_completions": True}, tiny.spread_reward),
    ],
    ids=["defaults", "no reference", "normalized", "masked"],
)
def test_rloo_updates_as_trl_does(run, model_dir, tmp_path, settings, reward):
    trl = pytest.importorskip("trl")
    # The batch is used three times, so that ratios leave 1. Another model is the reference, so that the KL is not 0.
    settings = {"num_generations": 4, "num_iterations": STEPS, "max_completion_length": 8} | settings
    algorithm = RLOO(**settings)
    rows = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in tiny.QUESTIONS[:3]]
    ours = run(
        algorithm,
        dataset=rows,
        reward_funcs=[reward],
        ref_model=tiny.make_model(seed=1) if algorithm.beta else None,
        max_steps=STEPS,
        learning_rate=RATE,
        max_tokens_per_microbatch=40,
    )
    assert 0 < ours.metrics[0]["completions/clipped_ratio"] < 1
    assert ours.metrics[-1]["clip_ratio/region_mean"] > 0

    class OnOurTokens(trl.RLOOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            assert prompt_ids == [sample["prompt_ids"] for sample in ours.samples]
            return [sample["completion_ids"] for sample in ours.samples]

    config = trl.RLOOConfig(**in_trl(tmp_path, per_device_train_batch_size=12, shuffle_dataset=False, **settings))
    trainer = OnOurTokens(str(model_dir), reward, config, Dataset.from_list(rows))
    if algorithm.beta:
        trainer.ref_model.load_state_dict(tiny.make_model(seed=1).state_dict())
    names = ["grad_norm", "clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean"]
    # TRL's loss has a constant for each masked sample.
    assert_same_run(ours, trainer, names if algorithm.mask_truncated_completions else [*names, "loss"])
    for name in ["reward", "reward_std", *(["kl", "entropy"] if algorithm.beta else [])]:
        assert ours.metrics[0][name] == pytest.approx(trainer.state.log_history[0][name], rel=1e-4), name


@pytest.mark.parametrize("bounds", [["1"], ["1", "-1"], ["0", "1", "2"]])
def test_a_clip_range_needs_two_numbers_in_order(bounds):
    with pytest.raises(UserError, match="two numbers, the lower one first"):
        RLOO(**parse(RLOO, ["--reward_clip_range", *bounds]))


@pytest.mark.parametrize(("writer", "reader"), [(ExampleRLOO, RLOO), (RLOO, ExampleRLOO)])
def test_a_run_of_the_other_class_of_that_name_is_refused(run, model_dir, jsonl, writer, reader):
    settings = {"model": model_dir, "tokenizer": None, "dataset": jsonl(tiny.QUESTIONS), "max_steps": 2}
    settings |= {"beta": 0, "num_generations": 2, "save_steps": 1}
    folder = run(writer(), **settings).output_dir
    assert parse(writer, ["--config", str(folder / "config.yaml")])["num_generations"] == 2
    with pytest.raises(UserError, match="is for another class called RLOO"):
        parse(reader, ["--config", str(folder / "config.yaml")])
    with pytest.raises(UserError, match=r"the algorithm was RLOO.* and is now RLOO"):
        run(reader(), resume_from_checkpoint=folder / "checkpoint-1", **settings)


def test_a_typed_config_may_name_the_algorithm_alone(tmp_path):
    (tmp_path / "run.yaml").write_text("algorithm: RLOO\nbeta: 0.1\n")
    assert parse(RLOO, ["--config", str(tmp_path / "run.yaml")]) == {"beta": 0.1}
