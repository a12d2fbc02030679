"""Training a reward model: against TRL, on every layout, and used as a reward."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from algos import DPO, GRPO, PPO, Distill, RewardModel, UserError
from algos.export import export
from tests import plain, tiny
from tests.algos.test_against_trl import RATE, STEPS, in_trl, trl
from tests.sharding.layouts import SPLIT, Outcome, job

TEMPLATE_WITH_A_TAIL = tiny.TEMPLATE.replace("{{ eos_token }}", "{{ eos_token }}{{ '\\n' }}")


def turns(row):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {name: [{"role": role, "content": row[name]}] for name, role in roles.items()}


def loaded(folder):
    return AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def chat_score(model, tokenizer, prompt, answer):
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    return model(**tokenizer.apply_chat_template(messages, return_tensors="pt")).logits.item()


def mean_margin(folder, rows):
    model, tokenizer = loaded(folder)
    margins = [
        chat_score(model, tokenizer, row["prompt"], row["chosen"])
        - chat_score(model, tokenizer, row["prompt"], row["rejected"])
        for row in rows
    ]
    return sum(margins) / len(margins)


@pytest.mark.parametrize(
    ("rows", "template", "pad_token", "settings"),
    [
        (tiny.PAIRS[:4], None, "<pad>", {}),
        (tiny.PAIRS[:4], None, None, {"center_rewards_coefficient": 0.1}),
        ([turns(row) | {"margin": n / 2} for n, row in enumerate(tiny.PAIRS[:4])], TEMPLATE_WITH_A_TAIL, "</s>", {}),
    ],
    ids=["text", "no pad token", "chat with margins"],
)
def test_it_updates_as_trl_does(run, tmp_path, rows, template, pad_token, settings):
    torch.manual_seed(0)
    start = AutoModelForSequenceClassification.from_config(tiny.make_config(num_labels=1))
    tokenizer = tiny.make_tokenizer(template)
    tokenizer.pad_token = pad_token
    for part in (start, tokenizer):
        part.save_pretrained(tmp_path / "start")
    flags = {"prompts_per_step": 4, "max_steps": STEPS, "learning_rate": RATE, "max_tokens_per_microbatch": 60}
    ours = run(RewardModel(**settings), model=tmp_path / "start", tokenizer=None, dataset=rows, **flags)

    config = trl.RewardConfig(**in_trl(tmp_path, per_device_train_batch_size=4, **settings))
    trainer = trl.RewardTrainer(str(tmp_path / "start"), args=config, train_dataset=Dataset.from_list(rows))
    trainer.train()
    our_change, their_change = (
        plain.weights(model) - plain.weights(start) for model in (loaded(ours.output_dir)[0], trainer.model)
    )
    assert plain.relative_error(our_change, their_change) < 1e-4
    for our_row, their_row in zip(ours.metrics, trainer.state.log_history[:STEPS], strict=True):
        for name in ("loss", "grad_norm", "accuracy", "margin", "mean_reward"):
            assert our_row[name] == pytest.approx(their_row[name], rel=1e-3, abs=1e-4), name


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"lora_r": 4}),
        ("gpt2", {"logprob_path": "plain"}),
        ("qwen3_moe", {"gradient_checkpointing": True}),
        ("gemma3", {}),
        ("opt", {}),
    ],
)
def test_the_saved_model_and_an_exported_checkpoint_score_as_in_training(run, saved_model, tmp_path, kind, settings):
    flags = {"model": saved_model(kind), "eval_dataset": tiny.PAIRS[3:], "learning_rate": 0.05, "save_steps": 1}
    ours = run(RewardModel(), **flags, **settings)
    before, _, after = ours.metrics
    assert after["eval_margin"] != pytest.approx(before["eval_margin"], abs=1e-3)
    export(ours.output_dir / "checkpoint-1", tmp_path / "exported")
    for folder in (ours.output_dir, tmp_path / "exported"):
        assert mean_margin(folder, tiny.PAIRS[3:]) == pytest.approx(after["eval_margin"], abs=1e-4)


@pytest.mark.parametrize("prompt_format", ["auto", "plain"])
def test_as_a_reward_it_reads_text_as_it_did_in_training(run, prompt_format):
    trained = run(RewardModel(), learning_rate=0.05, prompt_format=prompt_format)
    rl = run(GRPO(num_generations=2), reward_funcs=[str(trained.output_dir)])
    pairs = [
        {"prompt": first["prompt"], "chosen": first["completion"], "rejected": second["completion"]}
        for first, second in zip(rl.samples[::2], rl.samples[1::2], strict=True)
    ]
    again = run(RewardModel(), model=trained.output_dir, dataset=pairs, prompt_format=prompt_format)
    assert again.metrics[0]["mean_reward"] == pytest.approx(rl.metrics[0]["reward"], abs=1e-4)


def test_it_continues_the_adapter_of_a_language_model(run, model_dir, tmp_path):
    adapted = get_peft_model(tiny.make_model().from_pretrained(model_dir), LoraConfig(r=2, init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    from_adapter, from_merged = (
        run(RewardModel(), model=tmp_path / name, eval_dataset=tiny.PAIRS, learning_rate=0.05)
        for name in ("adapter", "merged")
    )
    assert from_adapter.metrics[1]["loss"] == pytest.approx(from_merged.metrics[1]["loss"], rel=1e-4)
    assert mean_margin(from_adapter.output_dir, tiny.PAIRS) == pytest.approx(
        from_adapter.metrics[-1]["eval_margin"], abs=1e-4
    )


@pytest.mark.parametrize("lora", [{}, {"lora_r": 4}], ids=["full", "lora"])
def test_every_layout_gives_one_result_and_resumes_exactly(two_ranks, model_dir, tmp_path, lora):
    settings = {"save_steps": 2, **lora}
    alone = Outcome(tmp_path / "alone", [job(RewardModel(), model_dir, tmp_path / "alone", **settings)()])
    for sharding in SPLIT:
        folder = tmp_path / sharding
        whole = Outcome(folder, two_ranks(job(RewardModel(), model_dir, folder, sharding=sharding, **settings)))
        whole.assert_same(alone)
    settings |= {"resume_from_checkpoint": str(folder / "checkpoint-2"), "sharding": sharding}
    resumed = Outcome(tmp_path / "again", two_ranks(job(RewardModel(), model_dir, tmp_path / "again", **settings)))
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


def test_long_pairs_are_counted_and_a_bad_margin_is_named(run, model_dir, caplog):
    run(RewardModel(max_length=28), model=model_dir, lora_r=2, check=True)
    assert "longer than --max_length 28" in caplog.text
    with pytest.raises(UserError, match="'wide' as its 'margin'"):
        run(RewardModel(), dataset=[tiny.PAIRS[0] | {"margin": "wide"}])


def test_a_4_bit_base_is_saved_as_an_ordinary_model(run, model_dir):
    ours = run(RewardModel(), model=model_dir, load_in_4bit=True, eval_dataset=tiny.PAIRS, learning_rate=0.05)
    assert mean_margin(ours.output_dir, tiny.PAIRS) == pytest.approx(ours.metrics[-1]["eval_margin"], abs=0.05)


def test_lora_leaves_a_language_model_object_as_it_is(run):
    ours = run(RewardModel(), lora_r=2)
    assert torch.equal(ours.weights, plain.weights(tiny.make_model()))


@pytest.mark.parametrize("check", [False, True])
def test_it_is_not_taken_for_a_language_model_or_overwritten_while_in_use(run, saved_model, check):
    folder = str(run(RewardModel()).output_dir)
    for algorithm, settings in ((DPO(), {"model": folder}), (Distill(teacher_model_name_or_path=folder), {})):
        with pytest.raises(UserError, match="is a sequence classifier"):
            run(algorithm, check=check, **settings)
    for algorithm, settings in ((GRPO(), {"reward_funcs": [folder]}), (PPO(value_model=folder), {})):
        with pytest.raises(UserError, match="would replace"):
            run(algorithm, output_dir=folder, overwrite_output_dir=True, check=check, **settings)
    with pytest.raises(UserError, match="no router loss"):
        run(RewardModel(), model=saved_model("mixtral"), router_aux_loss_coef=0.1, check=check)
