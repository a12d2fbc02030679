"""On the same tokens, TRL's trainers and ours make the same SGD updates."""

import pytest
from datasets import Dataset

from algos import DPO, GRPO
from tests import plain, tiny

trl = pytest.importorskip("trl", reason="the development extras are not installed")

STEPS, RATE = 3, 0.02


def in_trl(folder, **settings):
    return {
        "output_dir": str(folder / "trl"),
        "max_steps": STEPS,
        "optim": "sgd",
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "pad_to_multiple_of": None,
        "save_strategy": "no",
        "logging_steps": 1,
        "report_to": "none",
        "disable_tqdm": True,
    } | settings


def assert_same_run(ours, trainer, metrics):
    trainer.train()
    start = plain.weights(tiny.make_model())
    assert plain.relative_error(ours.weights - start, plain.weights(trainer.model) - start) < 1e-4
    for our_row, their_row in zip(ours.metrics, trainer.state.log_history[:STEPS], strict=True):
        for name in metrics:
            assert our_row[name] == pytest.approx(their_row[name], rel=1e-3, abs=1e-4), name


@pytest.mark.parametrize(
    "settings",
    [
        {"loss_type": "dapo"},
        {"loss_type": "grpo"},
        {"loss_type": "dr_grpo", "scale_rewards": "none"},
        {"loss_type": "cispo", "epsilon_high": 1.1},
        {"epsilon": 0.05, "epsilon_high": 0.3, "beta": 0.0},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.02},
        {"importance_sampling_level": "sequence", "epsilon": 0.02},
        {"scale_rewards": "batch", "temperature": 0.7},
        {"mask_truncated_completions": True},
    ],
    ids=str,
)
def test_grpo_updates_as_trl_does(run, model_dir, tmp_path, settings):
    # The batch is used three times, so that ratios leave 1, clipping acts and the KL term is not 0.
    settings = {"num_generations": 4, "num_iterations": STEPS, "max_completion_length": 8, "beta": 0.3} | settings
    rows = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in tiny.QUESTIONS[:3]]
    ours = run(GRPO(**settings), dataset=rows, max_steps=STEPS, learning_rate=RATE, max_tokens_per_microbatch=40)
    assert 0 < ours.metrics[0]["completions/clipped_ratio"] < 1
    clipping = "cispo_clip_ratio" if settings.get("loss_type") == "cispo" else "clip_ratio/region_mean"
    assert ours.metrics[-1][clipping] > 0

    class OnOurTokens(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            assert prompt_ids == [sample["prompt_ids"] for sample in ours.samples]
            return [sample["completion_ids"] for sample in ours.samples], None, None

    config = trl.GRPOConfig(**in_trl(tmp_path, per_device_train_batch_size=12, shuffle_dataset=False, **settings))
    trainer = OnOurTokens(str(model_dir), tiny.spread_reward, config, Dataset.from_list(rows))
    assert_same_run(ours, trainer, ["loss", "grad_norm"])
    for name in ("reward", "reward_std", "entropy", "completions/mean_length", "completions/clipped_ratio"):
        assert ours.metrics[0][name] == pytest.approx(trainer.state.log_history[0][name], rel=1e-4), name


@pytest.mark.parametrize(
    "settings",
    [
        *({"loss_type": [name]} for name in ("sigmoid", "hinge", "apo_zero", "apo_down", "sigmoid_norm", "sft")),
        {"loss_type": ["ipo"], "beta": 2.0},
        {"loss_type": ["robust"], "label_smoothing": 0.2},
        {"loss_type": ["sigmoid", "robust", "sft"], "loss_weights": [0.5, 0.2, 2.0], "label_smoothing": 0.1},
        {"max_length": 20},
    ],
    ids=str,
)
def test_dpo_updates_as_trl_does(run, model_dir, tmp_path, settings):
    ours = run(
        DPO(**settings),
        dataset=tiny.PAIRS[:4],
        prompt_format="plain",
        prompts_per_step=4,
        max_steps=STEPS,
        learning_rate=RATE,
        max_tokens_per_microbatch=60,
    )
    config = trl.DPOConfig(**in_trl(tmp_path, per_device_train_batch_size=4, **settings))
    trainer = trl.DPOTrainer(str(model_dir), args=config, train_dataset=Dataset.from_list(tiny.PAIRS[:4]))
    names = ["loss", "grad_norm", "entropy", "rewards/chosen", "rewards/margins", "logps/chosen", "logps/rejected"]
    assert_same_run(ours, trainer, names)
