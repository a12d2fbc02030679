"""One job for either trainer. Each returns rows of metrics under policy-zoo's names."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from benchmarks.speed.episodes import Reader, make_rollout_func
from benchmarks.speed.supervised import make_sft_trainer
from benchmarks.speed.workloads import Job, Peer, Row


def run_ours(job: Job, folder: str, callbacks: Sequence[Any] = ()) -> list[Row]:
    from algos import DPO, GRPO, SFT, ReMax, train

    class ShortWarmUp(GRPO):
        def collect(self, step: Any) -> Any:
            return self.sample(step, step.rows[: 1 if step.number == 1 else None])

    class ShortSupervisedWarmUp(SFT):
        def collect(self, step: Any) -> Any:
            if step.number == 1:
                step.rows = step.rows[:2]
            return super().collect(step)

    algorithms = {
        "grpo": GRPO,
        "remax": ReMax,
        "dpo": DPO,
        "sft": ShortSupervisedWarmUp,
        "grpo, warmed up on one prompt": ShortWarmUp,
    }
    episodes = {"environment": Reader, "max_turn_length": job.turn_tokens} if job.turn_tokens else {}
    return train(
        algorithms[job.algorithm](),
        model=job.model,
        dataset=job.rows,
        eval_dataset=job.held_out,
        eval_on_start=False,
        reward_funcs=job.rewards,
        prompts_per_step=job.prompts,
        output_dir=folder,
        callbacks=callbacks,
        **episodes | job.keywords,
    ).metrics


def run_trl(job: Job, folder: str, peer: Peer, grpo_trainer: type | None = None) -> list[Row]:
    """`grpo_trainer` is a subclass to use in place of TRL's GRPOTrainer."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import PrinterCallback, TrainerCallback
    from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

    clocks: list[Row] = []

    class StepTimer(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            clocks.append({"step_time": -now(), "sampling_time": 0.0})

        def on_step_end(self, *_: Any, **__: Any) -> None:
            clocks[-1]["step_time"] += now()

    class TimedSampling(grpo_trainer or GRPOTrainer):
        def _generate(self, *args: Any, **kwargs: Any) -> Any:
            started, result = now(), super()._generate(*args, **kwargs)
            clocks[-1]["sampling_time"] += (now() - started) * self.model.training
            return result

    settings = job.keywords | {
        "output_dir": folder,
        "per_device_train_batch_size": peer.microbatch,
        "gradient_accumulation_steps": job.prompts * job.settings.get("num_generations", 1) // peer.microbatch,
        "model_init_kwargs": {"dtype": peer.dtype},
        "gradient_checkpointing": peer.checkpointing,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    if job.device == "cpu":
        settings["pad_to_multiple_of"] = None  # its default suits a GPU's kernels
    adapter = None
    if "lora_r" in settings:
        rank = settings.pop("lora_r")
        alpha = settings.pop("lora_alpha")
        adapter = LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear", task_type="CAUSAL_LM")
    rows = Dataset.from_list(job.rows)
    if job.algorithm == "sft":
        trainer = make_sft_trainer(job, peer, settings, callbacks=[StepTimer()], peft_config=adapter)
    elif job.algorithm == "dpo":
        del settings["shuffle_dataset"]
        config = DPOConfig(**settings, train_sampling_strategy="sequential")
        trainer = DPOTrainer(job.model, args=config, train_dataset=rows, callbacks=[StepTimer()], peft_config=adapter)
    else:
        options = {"callbacks": [StepTimer()], "peft_config": adapter}
        if job.turn_tokens:
            settings["max_completion_length"] = job.turn_tokens  # TRL applies it to each call of its sampler
            options["rollout_func"] = make_rollout_func(job.rows)
        config = GRPOConfig(**settings, **_sampler_settings(job, peer), per_device_eval_batch_size=40)
        trainer = TimedSampling(job.model, job.rewards, config, rows, **options)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    metrics = [row | clock for row, clock in zip(trainer.state.log_history[: job.steps], clocks, strict=True)]
    if job.held_out:
        trainer.evaluate(Dataset.from_list(job.held_out))
        metrics.append(trainer.state.log_history[-1])
    return metrics


def _sampler_settings(job: Job, peer: Peer) -> dict[str, Any]:
    if peer.sampler == "continuous":
        room = {"max_memory_percent": 0.1} if job.device == "cpu" else None
        return {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": room}
    if peer.sampler != "vllm":
        return {}
    if job.device == "cpu":  # TRL has no flag for these, and vLLM would compute in bf16, which is many times slower
        from trl.generation import vllm_generation

        engine, on_cpu = vllm_generation.LLM, {"dtype": "float32", "enforce_eager": True}
        cache_bytes = (1024 if job.turn_tokens else 512) << 20  # all episodes stay in its prefix cache
        vllm_generation.LLM = lambda **options: engine(**options, **on_cpu, kv_cache_memory_bytes=cache_bytes)
    # The correction would cost it one more forward pass.
    return {"use_vllm": True, "vllm_max_model_length": 1024, "vllm_importance_sampling_correction": False}


def now() -> float:
    """The time once the GPU has done all that it was given."""
    import torch

    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
