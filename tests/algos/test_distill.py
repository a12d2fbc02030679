"""Distillation against TRL and plain torch, its memory, and the teachers that it refuses."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model

from algos import Distill, UserError
from rollout.logprobs import chunked_head
from tests import plain, tiny
from tests.algos.test_against_trl import RATE, STEPS, assert_same_run, in_trl, trl
from tests.sharding.layouts import SPLIT, Outcome, job

SAMPLES = {"dataset": tiny.QUESTIONS, "max_completion_length": 8}
LARGER = {"hidden_size": 48, "intermediate_size": 64}


@pytest.mark.parametrize(("beta", "temperature"), [(1.0, 1.0), (0.0, 1.0), (0.3, 0.7)])
def test_it_updates_as_trl_does(run, model_dir, saved_model, tmp_path, beta, temperature):
    teacher = str(saved_model("qwen3", **LARGER))
    settings = {"beta": beta, "temperature": temperature, "max_completion_length": 8}
    rows = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in tiny.QUESTIONS[:3]]
    algorithm = Distill(teacher_model_name_or_path=teacher, **settings)
    ours = run(algorithm, dataset=rows, max_steps=STEPS, learning_rate=RATE, max_tokens_per_microbatch=40)
    samples = iter(ours.samples)

    class OnOurTokens(trl.DistillationTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            taken = [next(samples) for _ in prompt_ids]
            assert prompt_ids == [sample["prompt_ids"] for sample in taken]
            return [sample["completion_ids"] for sample in taken]

    flags = in_trl(tmp_path, per_device_train_batch_size=3, shuffle_dataset=False, **settings)
    config = trl.DistillationConfig(**flags)
    trainer = OnOurTokens(str(model_dir), teacher, args=config, train_dataset=Dataset.from_list(rows))
    assert_same_run(ours, trainer, ["loss", "grad_norm", "entropy"])


@pytest.mark.parametrize(("kind", "student"), [("gemma2", "llama"), ("cohere", "bloom"), ("phi", "llama")])
def test_a_teacher_that_scales_caps_or_biases_its_logits_is_read_in_chunks(run, monkeypatch, kind, student):
    monkeypatch.setattr(chunked_head, "CHUNK_LOGITS", 24 * tiny.VOCABULARY)
    teacher = tiny.make_model(kind, seed=1, attention="eager")
    ours = run(
        Distill(teacher_model_name_or_path=teacher, num_generations=2), model=tiny.make_model(student), **SAMPLES
    )

    def loss_of(model):
        divergences = []
        for sample in ours.samples:
            ids = torch.tensor([sample["prompt_ids"] + sample["completion_ids"]])
            span = slice(len(sample["prompt_ids"]) - 1, -1)
            log_p = model(ids).logits[0, span].log_softmax(-1)
            log_q = teacher(ids).logits[0, span].log_softmax(-1).detach()
            divergences.append(torch.nn.functional.kl_div(log_q, log_p, log_target=True, reduction="none").sum(-1))
        return torch.cat(divergences).mean()

    ours.assert_update(loss_of, tiny.make_model(student))


def test_memory_does_not_grow_with_tokens_times_vocabulary(run, monkeypatch):
    vocabulary, samples = 20_000, 16
    monkeypatch.setattr(chunked_head, "CHUNK_LOGITS", 64 * vocabulary)

    def peak(length):
        student, teacher = (tiny.make_model(seed=seed, vocab_size=vocabulary) for seed in (0, 1))
        student.generation_config.eos_token_id = [tiny.EOS]
        algorithm = Distill(teacher_model_name_or_path=teacher, num_generations=samples, max_completion_length=length)
        with torch.profiler.profile(profile_memory=True) as profile:
            ours = run(algorithm, model=student, dataset=tiny.QUESTIONS[:1], prompts_per_step=1, fast_kernels=False)
        assert ours.metrics[0]["completions/mean_length"] > 0.9 * length
        return plain.peak_bytes(profile)

    more_logit_bytes = 4 * vocabulary * samples * (32 - 4)
    assert peak(32) - peak(4) < 0.2 * more_logit_bytes


@pytest.mark.parametrize("settings", [{}, {"lora_r": 4, "offload_frozen_models": True}], ids=["full", "lora"])
def test_every_layout_gives_one_result_and_resumes_exactly(two_ranks, model_dir, saved_model, tmp_path, settings):
    algorithm = Distill(teacher_model_name_or_path=str(saved_model("qwen3", **LARGER)), beta=0.5)
    settings = SAMPLES | settings | {"save_steps": 2, "eval_dataset": tiny.QUESTIONS[:3]}
    alone = Outcome(tmp_path / "alone", [job(algorithm, model_dir, tmp_path / "alone", **settings)()])
    assert alone.metrics[-1]["eval_loss"] > 0
    for sharding in SPLIT:
        folder = tmp_path / sharding
        whole = Outcome(folder, two_ranks(job(algorithm, model_dir, folder, sharding=sharding, **settings)))
        whole.assert_same(alone)
    resume = {"resume_from_checkpoint": str(folder / "checkpoint-2"), "sharding": sharding}
    resumed = Outcome(
        tmp_path / "again", two_ranks(job(algorithm, model_dir, tmp_path / "again", **resume, **settings))
    )
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


def test_rewards_are_optional_and_only_logged(run, caplog):
    algorithm = Distill(teacher_model_name_or_path=tiny.make_model(seed=1))
    without = run(algorithm, eval_dataset=tiny.QUESTIONS[:2], **SAMPLES)
    assert "reward" not in without.metrics[1]
    assert not without.metrics[-1].get("eval_unscored_rows")
    scored = run(algorithm, eval_dataset=tiny.QUESTIONS[:2], reward_funcs=[tiny.spread_reward], **SAMPLES)
    assert scored.metrics[-1]["eval_reward"] > 0
    assert torch.equal(scored.weights, without.weights)


@pytest.mark.parametrize("check", [False, True])
def test_a_teacher_with_another_vocabulary_is_refused(run, saved_model, tmp_path, check):
    with pytest.raises(UserError, match="another vocabulary than the policy: 400 logits against 320"):
        run(Distill(teacher_model_name_or_path=str(saved_model(vocab_size=400))), check=check, **SAMPLES)

    tiny.make_model().save_pretrained(tmp_path / "teacher")
    other = tiny.make_tokenizer().train_new_from_iterator(["zebra quartz jukebox"] * 3, tiny.VOCABULARY)
    other.save_pretrained(tmp_path / "teacher")
    with pytest.raises(UserError, match="The teacher has another vocabulary"):
        run(Distill(teacher_model_name_or_path=str(tmp_path / "teacher")), check=check, **SAMPLES)


def test_a_teacher_with_an_adapter_on_its_head_has_to_be_merged(run):
    teacher = get_peft_model(tiny.make_model(), LoraConfig(r=2, target_modules=["lm_head"]))
    with pytest.raises(UserError, match="merge that"):
        run(Distill(teacher_model_name_or_path=teacher), **SAMPLES)


def test_a_resume_with_other_teacher_weights_is_refused(run, model_dir):
    first = run(Distill(teacher_model_name_or_path=tiny.make_model(seed=1)), model=model_dir, save_steps=1, **SAMPLES)
    resume = {"resume_from_checkpoint": str(first.output_dir / "checkpoint-1"), "max_steps": 2}
    with pytest.raises(UserError, match="is not the one that"):
        run(Distill(teacher_model_name_or_path=tiny.make_model(seed=2)), model=model_dir, **resume, **SAMPLES)
