"""On the same tokens, TRL's trainers and ours make the same SGD updates."""

from importlib import import_module

import pytest
import torch
from datasets import Dataset

from algos import DPO, GRPO
from examples.engine import SecondCopy
from tests import plain, tiny

trl = pytest.importorskip("trl", reason="the development extras are not installed")

STEPS, RATE = 3, 0.02
CHATS = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in tiny.QUESTIONS[:3]]
# The batch is used three times, so that ratios leave 1, clipping acts and the KL term is not 0.
REUSED_BATCH = {"num_generations": 4, "num_iterations": STEPS, "max_completion_length": 8, "beta": 0.3}
PAIR_METRICS = ["loss", "grad_norm", "rewards/chosen", "rewards/margins", "logps/chosen", "logps/rejected"]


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


def our_grpo(run, settings, **overrides):
    sizes = {"max_steps": STEPS, "learning_rate": RATE, "max_tokens_per_microbatch": 40}
    return run(GRPO(**settings), dataset=CHATS, **sizes, **overrides)


def trls_grpo(ours, model_dir, folder, settings, rewards=tiny.spread_reward):
    """It trains on the samples of our run, in one micro-batch."""

    class OnOurTokens(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            assert prompt_ids == [sample["prompt_ids"] for sample in ours.samples]
            return [sample["completion_ids"] for sample in ours.samples], None, None

    config = trl.GRPOConfig(**in_trl(folder, per_device_train_batch_size=12, shuffle_dataset=False, **settings))
    return OnOurTokens(str(model_dir), rewards, config, Dataset.from_list(CHATS))


def our_dpo(run, settings, **overrides):
    sizes = {"prompts_per_step": 4, "max_steps": STEPS, "learning_rate": RATE, "max_tokens_per_microbatch": 60}
    return run(DPO(**settings), prompt_format="plain", **{"dataset": tiny.PAIRS[:4]} | sizes | overrides)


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
        {"loss_type": "bnpo", "use_bias_correction_kl": False},
        {"loss_type": "luspo", "importance_sampling_level": "sequence", "epsilon": 0.02},
        {"epsilon": 0.02, "delta": 1.05},
    ],
    ids=str,
)
def test_grpo_updates_as_trl_does(run, model_dir, tmp_path, settings):
    settings = REUSED_BATCH | settings
    ours = our_grpo(run, settings)
    assert 0 < ours.metrics[0]["completions/clipped_ratio"] < 1
    clipping = "cispo_clip_ratio" if settings.get("loss_type") == "cispo" else "clip_ratio/region_mean"
    assert ours.metrics[-1][clipping] > 0

    trainer = trls_grpo(ours, model_dir, tmp_path, settings)
    assert_same_run(ours, trainer, ["loss", "grad_norm"])
    for name in ("reward", "reward_std", "entropy", "completions/mean_length", "completions/clipped_ratio"):
        assert ours.metrics[0][name] == pytest.approx(trainer.state.log_history[0][name], rel=1e-4), name


def equal_in_the_first_group(completion_ids, **_):
    """Those samples have no advantage, and still count in the quantile, the entropy bonus and VESPO's metric."""
    return [0.5] * 4 + tiny.spread_reward(completion_ids[4:])


VESPO_SHAPE = {"vespo_k_pos": 1.5, "vespo_lambda_pos": 0.5, "vespo_k_neg": 0.7, "vespo_lambda_neg": 1.2}


@pytest.mark.parametrize(
    ("settings", "metrics"),
    [
        ({"loss_type": "sapo", "sapo_temperature_pos": 2.0, "sapo_temperature_neg": 5.0, "beta": 0.3}, ["loss"]),
        ({"loss_type": "vespo"}, ["loss", "vespo/phi_seq_mean"]),
        ({"loss_type": "vespo", "beta": 0.3} | VESPO_SHAPE, ["loss", "vespo/phi_seq_mean"]),
        ({"top_entropy_quantile": 0.3}, ["loss"]),
        ({"loss_type": "grpo", "entropy_coef": 0.2}, ["policy_loss", "entropy", "entropy_coef", "loss"]),
        (
            {"top_entropy_quantile": 0.6, "entropy_coef": 0.2, "beta": 0.3, "mask_truncated_completions": True},
            ["policy_loss", "entropy", "loss"],
        ),
        ({"off_policy_mask_threshold": 0.05, "epsilon": 0.9, "beta": 0.3}, ["loss", "kl"]),
    ],
    ids=str,
)
def test_grpos_gates_masks_and_entropy_bonus_update_as_trls_do(run, model_dir, tmp_path, settings, metrics):
    settings = REUSED_BATCH | {"beta": 0.0} | settings
    ours = our_grpo(run, settings, reward_funcs=[equal_in_the_first_group])
    trainer = trls_grpo(ours, model_dir, tmp_path, settings, equal_in_the_first_group)
    assert_same_run(ours, trainer, ["grad_norm", *metrics])

    if "off_policy_mask_threshold" in settings:
        unmasked = our_grpo(run, settings | {"off_policy_mask_threshold": 99}, reward_funcs=[equal_in_the_first_group])
        assert ours.metrics[-1]["grad_norm"] != pytest.approx(unmasked.metrics[-1]["grad_norm"], rel=0.01)


@pytest.mark.parametrize(
    "settings",
    [
        {"entropy_target": 9, "entropy_coef": 0.1, "entropy_coef_max": 0.5},
        {"entropy_target": 9, "top_entropy_quantile": 0.5},
        {"entropy_target": 0.1, "entropy_coef": 0.5, "entropy_coef_min": 0.1},
    ],
    ids=["rises", "rises from 0", "falls"],
)
def test_adaptive_entropy_updates_as_trls_does(run, model_dir, tmp_path, settings):
    settings = REUSED_BATCH | {"use_adaptive_entropy": True, "entropy_coef_delta": 0.25} | settings
    ours = our_grpo(run, settings)
    trainer = trls_grpo(ours, model_dir, tmp_path, settings)
    assert_same_run(ours, trainer, ["loss", "policy_loss", "grad_norm", "entropy_coef"])
    has_bonus = [row["loss"] != row["policy_loss"] for row in ours.metrics]
    assert has_bonus == [False] + [settings["entropy_target"] == 9] * 2


def test_normalize_then_sum_updates_as_trl_does(run, model_dir, tmp_path):
    def with_gaps(completion_ids, **_):
        """The first group has one score, the second all, and the third three."""
        return [None if index in (0, 1, 2, 9) else float(ids[0]) for index, ids in enumerate(completion_ids)]

    rewards = [equal_in_the_first_group, with_gaps]
    settings = REUSED_BATCH | {"multi_objective_aggregation": "normalize_then_sum"}
    ours = our_grpo(run, settings, reward_funcs=rewards, reward_weights=[2.0, 0.5])
    trainer = trls_grpo(ours, model_dir, tmp_path, settings | {"reward_weights": [2.0, 0.5]}, rewards)
    assert_same_run(ours, trainer, ["loss", "grad_norm"])
    assert [sample["advantage"] for sample in ours.samples[:4]] == [0] * 4


@pytest.mark.parametrize(
    ("settings", "mode"),
    [
        ({"loss_type": "vespo"}, "token_truncate"),
        ({"loss_type": "vespo"}, "token_mask"),
        ({"off_policy_mask_threshold": 0.02, "epsilon": 0.9}, "token_truncate"),
    ],
    ids=str,
)
def test_a_sampler_with_other_weights_is_allowed_for_as_in_trl(run, model_dir, tmp_path, monkeypatch, settings, mode):
    sampler = tiny.make_model()
    sampler.lm_head.weight.data *= 0.9
    monkeypatch.setattr(SecondCopy, "sync", lambda self: self.model.load_state_dict(sampler.state_dict()))
    correction = {"mode": mode, "clip_min": 0.85, "clip_max": 1.2}
    correction = {f"vllm_importance_sampling_{name}": value for name, value in correction.items()}
    settings = REUSED_BATCH | {"beta": 0.0} | settings
    ours = our_grpo(run, settings, rollout="examples.engine:SecondCopy", max_sampling_logp_difference=0, **correction)
    assert 0.1 < ours.metrics[0]["sampling/frac_modified_importance_sampling_ratio"] < 0.9

    trainer = trls_grpo(ours, model_dir, tmp_path, settings | correction)
    compute_loss = trainer._compute_loss

    def as_after_vllm(model, inputs):
        logps = torch.zeros(inputs["completion_ids"].shape)
        for row, mask in enumerate(inputs["completion_mask"].bool()):
            prompt = inputs["prompt_ids"][row][inputs["prompt_mask"][row].bool()]
            logps[row, mask] = plain.logps(sampler, prompt.tolist(), inputs["completion_ids"][row][mask].tolist())
        with monkeypatch.context() as patch:
            patch.setattr(trainer, "use_vllm", True)
            return compute_loss(model, inputs | {"sampling_per_token_logps": logps.detach()})

    trainer._compute_loss = as_after_vllm
    assert_same_run(ours, trainer, ["grad_norm"])


@pytest.mark.parametrize(
    "settings",
    [
        *({"loss_type": [name]} for name in ("sigmoid", "hinge", "apo_zero", "apo_down", "sigmoid_norm", "sft")),
        *({"loss_type": [name]} for name in ("nca_pair", "bco_pair", "udpo")),
        {"loss_type": ["ipo"], "beta": 2.0},
        {"loss_type": ["sppo_hard"], "loss_weights": [0.01], "beta": 0.5},
        {"loss_type": ["discopop"], "discopop_tau": 0.7},
        *({"loss_type": [name], "label_smoothing": 0.2} for name in ("robust", "exo_pair", "udpo")),
        {"loss_type": ["sigmoid", "robust", "sft"], "loss_weights": [0.5, 0.2, 2.0], "label_smoothing": 0.1},
        {"max_length": 20},
        {"loss_type": ["sigmoid", "sigmoid_norm", "sft"], "ld_alpha": 0.3},
        {"loss_type": ["sigmoid", "sft"], "loss_weights": [300.0, 100.0], "use_weighting": True, "ld_alpha": 0.5},
        {"f_divergence_type": "forward_kl", "beta": 0.02},
        {"f_divergence_type": "js_divergence", "loss_type": ["sigmoid", "sigmoid_norm"]},
        {"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 0.8},
    ],
    ids=str,
)
def test_dpo_updates_as_trl_does(run, model_dir, tmp_path, settings):
    config = trl.DPOConfig(**in_trl(tmp_path, per_device_train_batch_size=4, **settings))
    trainer = trl.DPOTrainer(str(model_dir), args=config, train_dataset=Dataset.from_list(tiny.PAIRS[:4]))
    assert_same_run(our_dpo(run, settings), trainer, [*PAIR_METRICS, "entropy"])


@pytest.mark.parametrize("name", ["aot", "aot_unpaired"])
def test_a_loss_that_sorts_the_step_updates_as_trl_does(run, model_dir, saved_model, tmp_path, name):
    # Another reference, and answers of one length, or both sides of the loss would be in the same order.
    answers = [("bcd", "fgj"), ("kpq", "vxz"), ("zxb", "cjk"), ("qgv", "pfd")]
    rows = [row | {"chosen": one, "rejected": other} for row, (one, other) in zip(tiny.PAIRS, answers, strict=False)]
    given = {"dataset": rows, "ref_model": saved_model(seed=1)}
    settings = {"loss_type": [name], "label_smoothing": 0.1}
    config = trl.DPOConfig(**in_trl(tmp_path, per_device_train_batch_size=4, **settings))
    trainer = trl.DPOTrainer(str(model_dir), tiny.make_model(seed=1), config, train_dataset=Dataset.from_list(rows))
    ours = our_dpo(run, settings, **given)
    assert_same_run(ours, trainer, PAIR_METRICS)

    one_by_one = our_dpo(run, settings, prompts_per_step=1, max_steps=4, learning_rate=0, **given)
    assert ours.metrics[0]["loss"] != pytest.approx(sum(row["loss"] for row in one_by_one.metrics) / 4, rel=1e-3)


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize(
    ("name", "ours", "theirs", "metrics"),
    [
        ("CPO", {"loss_type": ["simpo"], "beta": 2.0}, {"loss_type": "simpo", "beta": 2.0, "cpo_alpha": 0}, []),
        (
            "CPO",
            {"loss_type": ["simpo", "sft"], "loss_weights": [1, 0.3], "simpo_gamma": 1.2, "label_smoothing": 0.1},
            {"loss_type": "simpo", "cpo_alpha": 0.3, "simpo_gamma": 1.2, "label_smoothing": 0.1},
            [],
        ),
        (
            "CPO",
            {"loss_type": ["simpo"], "beta": 0.5, "alpha": 0.25},
            {"loss_type": "alphapo", "beta": 0.5, "alpha": 0.25},
            [],
        ),
        (
            "ORPO",
            {"loss_type": ["orpo"], "beta": 0.7},
            {"beta": 0.7},
            ["nll_loss", "log_odds_ratio", "log_odds_chosen"],
        ),
    ],
    ids=["simpo", "simpo with sft", "alphapo", "orpo"],
)
def test_a_loss_with_no_reference_updates_as_trl_does(run, tokenizer, tmp_path, caplog, name, ours, theirs, metrics):
    peer = import_module(f"trl.experimental.{name.lower()}")
    settings = in_trl(tmp_path, per_device_train_batch_size=4, remove_unused_columns=False, **theirs)
    del settings["pad_to_multiple_of"]
    trainer = getattr(peer, f"{name}Trainer")(
        tiny.make_model(),
        args=getattr(peer, f"{name}Config")(**settings),
        train_dataset=Dataset.from_list(tiny.PAIRS[:4]),
        processing_class=tokenizer,
    )
    assert_same_run(our_dpo(run, ours), trainer, [*PAIR_METRICS, "rewards/accuracies", *metrics])
    assert "Reference: none." in caplog.text


def test_keep_end_updates_as_trl_does_where_the_answers_are_equally_long(run, model_dir, tmp_path, caplog):
    pairs = [{"prompt": row["prompt"], "chosen": "abc", "rejected": "xyz"} for row in tiny.QUESTIONS[:4]]
    settings = {"max_length": 12, "truncation_mode": "keep_end"}
    too_long = {"prompt": "a", "chosen": "b" * 12, "rejected": "c"}
    ours = our_dpo(run, settings, dataset=[*pairs, too_long])
    assert "3 training row(s) lose the start of their prompt" in caplog.text
    assert "dropped 1 because an answer alone fills" in caplog.text
    config = trl.DPOConfig(**in_trl(tmp_path, per_device_train_batch_size=4, **settings))
    trainer = trl.DPOTrainer(str(model_dir), args=config, train_dataset=Dataset.from_list(pairs))
    assert_same_run(ours, trainer, PAIR_METRICS)
