"""The settings that all algorithms share."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, fields
from typing import Any, Literal

from algos.config.flags import flag, validate
from rollout.options import Options as RolloutOptions
from sharding import UserError
from sharding.options import Lora, Options

SchedulerType = Literal["linear", "cosine", "constant", "constant_with_warmup", "inverse_sqrt"]
TRL_STEP_SIZE = {"per_device_train_batch_size", "gradient_accumulation_steps"}


@dataclass(kw_only=True)
class Model:
    model_name_or_path: Any = flag(None, "Hub id or folder of a model or a LoRA adapter", alias="model")
    tokenizer_name_or_path: Any = flag(None, "By default the model's own", alias="tokenizer")
    use_peft: bool | None = flag(None, "Train a LoRA adapter; by default if any --lora flag is given")
    lora_r: int | None = flag(None, "The adapter's rank, by default 16", minimum=1)
    lora_alpha: int | None = flag(None, "The adapter is scaled by alpha / r; by default 32", minimum=1)
    lora_target_modules: list[str] | None = flag(None, "By default all-linear: each linear layer but the head")
    load_in_4bit: bool = flag(False, "QLoRA: train an adapter on a base quantized to 4 bits; needs bitsandbytes")


@dataclass(kw_only=True)
class Reference:
    ref_model: Any = flag(None, "Hub id or folder; by default the policy as training began")
    sync_ref_model: bool = flag(False, "Move the reference towards the policy during the run")
    ref_model_sync_steps: int = flag(512, "Steps between moves", minimum=1)
    ref_model_mixup_alpha: float = flag(0.6, "The policy's share in the moved reference", minimum=0, maximum=1)


@dataclass(kw_only=True)
class Data:
    dataset_name: Any = flag(None, "File, folder or Hub id", alias="dataset")
    dataset_config: str | None = flag(None, "The configuration of a Hub data set, or a sub-folder of a local one")
    dataset_train_split: str = flag("train", "The split to train on")
    dataset_test_split: str = flag("test", "The split to evaluate on")
    dataset_encoding: str | None = flag(None, "Of text files; by default UTF-8, UTF-16 or cp1252, as found")
    prompt_column: str | None = flag(None, "By default prompt, question, problem, instruction or messages")
    answer_column: str | None = flag(None, "The column that rewards get as `answer`")
    skip_bad_rows: bool = flag(False, "Drop and count malformed or empty rows, which otherwise stop the run")
    max_prompt_length: int | None = flag(None, "Drop and count rows whose prompt has more tokens", minimum=1)
    system_prompt: str | None = flag(None, "For rows that have none of their own")
    chat_template: str | None = flag(
        None, "A Jinja template, or its file, in place of the tokenizer's", alias="chat_template_path"
    )
    chat_template_kwargs: dict[str, Any] | None = flag(None, 'For the template, such as {"enable_thinking": false}')
    prompt_format: Literal["auto", "chat", "plain"] = flag(
        "auto", "Whether a plain-text prompt becomes a user turn; auto: if the tokenizer has a chat template"
    )
    shuffle_dataset: bool = flag(True, "Take the rows in a new random order in each epoch")
    remove_unused_columns: bool = flag(False, "Has no effect, as every column is kept; for scripts written for TRL")


@dataclass(kw_only=True)
class Rewards:
    reward_funcs: list[Any] = flag([], "Each is a built-in name, file.py:function, module.function or a reward model")
    reward_weights: list[float] | None = flag(None, "A weight for each reward; by default 1")
    reward_kwargs: dict[str, Any] | None = flag(None, 'For the functions that name them, such as {"pattern": "A.*"}')
    reward_timeout: float | None = flag(None, "Seconds for a call in a worker process, by default 300", above=0)
    reward_workers: int | None = flag(None, "Processes that score, in each rank; 0 is the trainer's own", minimum=0)
    reward_model_label: str | None = flag(None, "A classifier's good label; by default the one called positive")


@dataclass(kw_only=True)
class Training:
    prompts_per_step: int | None = flag(None, "Rows in one optimizer step, by default 8", minimum=1)
    per_device_train_batch_size: int | None = flag(None, "TRL's way to set prompts_per_step", minimum=1)
    gradient_accumulation_steps: int | None = flag(None, "TRL's way to set prompts_per_step", minimum=1)
    max_steps: int = flag(-1, "Optimizer steps; -1 leaves it to num_train_epochs", minimum=-1)
    num_train_epochs: float = flag(3.0, "Passes over the data", above=0)
    seed: int = flag(42, "Fixes the data order, the samples and a new adapter", minimum=0, below=2**63)
    learning_rate: float = flag(1e-6, "The peak learning rate", minimum=0)
    lr_scheduler_type: SchedulerType = flag("linear", "The learning rate's course")
    warmup_steps: float = flag(0.0, "A number of steps, or below 1 a share of the run", minimum=0)
    optim: Literal["adamw", "sgd"] = flag(
        "adamw", "sgd has no momentum", synonyms={"adamw_torch": "adamw", "adamw_torch_fused": "adamw"}
    )
    adam_beta1: float = flag(0.9, "AdamW's decay of the mean", minimum=0, below=1)
    adam_beta2: float = flag(0.999, "AdamW's decay of the square", minimum=0, below=1)
    adam_epsilon: float = flag(1e-8, "AdamW's epsilon", above=0)
    weight_decay: float = flag(0.0, "Applies to matrices, not to biases or norms", minimum=0)
    max_grad_norm: float = flag(1.0, "Gradient clipping; 0 is off", minimum=0)
    router_aux_loss_coef: float = flag(0.0, "Weight of a mixture of experts' load-balancing loss", minimum=0)


@dataclass(kw_only=True)
class Compute:
    use_cpu: bool = flag(False, "Stay on the CPU even if there is a GPU")
    bf16: bool | None = flag(None, "Compute in bf16, with float32 master weights; by default on a GPU that has it")
    gradient_checkpointing: bool | None = flag(
        None, "Recompute activations to save memory; by default if a GPU needs it"
    )
    max_tokens_per_microbatch: int | None = flag(
        None,
        "Bounds memory in training, and never changes the result; by default 2048, or sized for the GPU",
        minimum=1,
    )
    max_sequences_in_flight: int | None = flag(
        None, "Bounds memory in sampling, and never changes the result; by default 128, or sized for the GPU", minimum=1
    )
    logprob_path: Literal["auto", "packed", "plain"] = flag("auto", "Whether a group's prompt is computed once")
    fast_kernels: bool = flag(True, "Use this device's short cuts for speed; never changes the result")
    torch_compile: bool = flag(False, "Compile the layers for the update; takes a minute or more at the start")
    offload_frozen_models: bool = flag(False, "Keep the reference and reward models on the host between uses")


@dataclass(kw_only=True)
class Sharding:
    sharding: str = flag("auto", "none, ddp, fsdp2, zero1, zero2, zero3 or module:Class; auto: fsdp2 on several ranks")
    shard_group_size: int | None = flag(None, "fsdp2: split the model over this many ranks, and copy that", minimum=1)
    reshard_after_forward: bool | None = flag(None, "fsdp2: with false, a layer stays gathered for its backward pass")
    cpu_offload: bool = flag(False, "Keep the optimizer's state, and under fsdp2 and zero3 the weights, on the CPU")
    deepspeed: str | None = flag(None, "A DeepSpeed JSON file; flags override it")
    gather_for_generation: bool = flag(
        True, "Sample from a whole model in each rank; with false it stays sharded", alias="ds3_gather_for_generation"
    )
    ddp_timeout: int = flag(1800, "Seconds that a rank waits for the others", minimum=1)


@dataclass(kw_only=True)
class Rollouts:
    rollout: str = flag("auto", "torch (built in), vllm, vllm-server or module:Class; auto: vllm on a GPU if installed")
    vllm_tensor_parallel_size: int = flag(1, "vllm: the ranks that share an engine", minimum=1)
    vllm_gpu_memory_utilization: float = flag(0.3, "vllm: the engine's share of a GPU's memory", above=0, below=1)
    vllm_enable_sleep_mode: bool = flag(False, "vllm: give that memory back while the policy trains")
    vllm_max_model_length: int | None = flag(None, "vllm: its context; by default the run's longest text", minimum=2)
    vllm_engine_kwargs: dict[str, Any] | None = flag(
        None, 'vllm: any arguments of LLM, such as {"enforce_eager": true}'
    )
    vllm_server_base_url: str | None = flag(None, "vllm-server: its address, such as http://127.0.0.1:8000")
    vllm_server_timeout: float = flag(240.0, "vllm-server: seconds to wait for it to come up", above=0)
    vllm_request_timeout: float = flag(1200.0, "vllm-server: seconds to wait for an answer", above=0)
    vllm_shared_dir: str | None = flag(None, "vllm-server: a folder that it can read; by default output_dir")
    vllm_group_port: int = flag(51216, "vllm-server: the trainer's port for NCCL", minimum=1, maximum=65535)
    max_staleness: int = flag(
        0, "vllm-server: with 1, sample the next batch while this one trains", minimum=0, maximum=1
    )
    vllm_importance_sampling_correction: bool = flag(
        True, "Weight samples by the trainer's probability / the sampler's"
    )
    vllm_importance_sampling_mode: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] = flag(
        "sequence_mask", "What a weight is for, and whether one out of bounds is clipped or set to 0"
    )
    vllm_importance_sampling_clip_min: float | None = flag(None, "The weights' lower bound", minimum=0, maximum=1)
    vllm_importance_sampling_clip_max: float | None = flag(
        3.0, "Their upper bound; `none` is off", minimum=1, alias="vllm_importance_sampling_cap"
    )
    max_sampling_logp_difference: float = flag(
        0.2, "Stop if the sampler's log-probs are further than this from the trainer's on average; 0 is off", minimum=0
    )


@dataclass(kw_only=True)
class Evaluation:
    eval_dataset: Any = flag(None, "File, folder or Hub id to evaluate on")
    eval_fraction: float = flag(0.0, "Or the share of the training rows to hold out", minimum=0, below=1)
    eval_strategy: Literal["auto", "no", "steps", "epoch"] = flag(
        "auto", "When to evaluate besides start and end; auto: every eval_steps, if given", synonyms={"false": "no"}
    )
    eval_steps: int | None = flag(None, "Steps between evaluations", minimum=1)
    eval_on_start: bool = flag(True, "Evaluate before the first step")


@dataclass(kw_only=True)
class Checkpoints:
    save_steps: int = flag(500, "Write checkpoint-N at this interval; 0 is off", minimum=0, synonyms={"none": "0"})
    save_total_limit: int | None = flag(None, "Keep this many; the newest and the best always stay", minimum=1)
    resume_from_checkpoint: Any = flag(None, "A checkpoint; without one, the newest in output_dir if it has any")
    metric_for_best_model: str | None = flag(None, "Keep the checkpoint of the best evaluation by this metric")
    greater_is_better: bool | None = flag(None, "By default unless the metric's name ends in loss")
    load_best_model_at_end: bool = flag(False, "Make that checkpoint the final model")


@dataclass(kw_only=True)
class Output:
    check: bool = flag(False, "Check settings, data and rewards without loading weights, and exit")
    output_dir: str | None = flag(None, "By default a new folder in runs/")
    overwrite_output_dir: bool = flag(False, "Replace an earlier run in output_dir")
    save_dtype: Literal["float32", "bfloat16", "float16"] = flag("float32", "The final model's type")
    logging_steps: int = flag(10, "Steps between lines in the terminal and trackers. metrics.jsonl has all", minimum=1)
    log_completions: bool = flag(True, "Write completions.jsonl")
    log_completions_steps: int = flag(1, "Write one batch of samples in this many", minimum=1)
    disable_tqdm: bool = flag(False, "Hide the progress bar")


@dataclass(kw_only=True)
class Reports:
    write_report: bool = flag(True, "Keep report.html up to date")
    report_to: list[Literal["tensorboard", "wandb", "trackio", "mlflow"]] | None = flag(
        None, "Trackers; by default none"
    )
    project: str | None = flag(None, "The trackers' project, by default policy-zoo")
    run_name: str | None = flag(None, "The run's name in trackers; by default that of output_dir")
    push_to_hub: bool = flag(False, "Send the final model and its card to the Hugging Face Hub")
    hub_model_id: str | None = flag(None, "Its repository; by default named as output_dir is")
    hub_private_repo: bool | None = flag(None, "Whether a new repository is private; by default as the account has it")


@dataclass(kw_only=True)
class Settings(
    Reports, Output, Checkpoints, Evaluation, Rollouts, Sharding, Compute, Training, Rewards, Data, Reference, Model
):
    def __post_init__(self) -> None:
        validate(self)
        for name in ("model_name_or_path", "dataset_name"):
            if getattr(self, name) is None:
                raise UserError(f"--{name} is missing. Give a path or a Hub id.")
        asked = self.resume_from_checkpoint
        self.resume_from_checkpoint = {"true": True, "false": None, "none": None}.get(str(asked).lower(), str(asked))
        if self.resume_from_checkpoint is True and not self.output_dir:
            raise UserError("--resume_from_checkpoint without a path looks in --output_dir. Give one of the two.")
        if self.load_best_model_at_end and not self.metric_for_best_model:
            raise UserError("--load_best_model_at_end needs --metric_for_best_model, such as reward or loss.")
        if self.max_steps == 0:
            raise UserError("--max_steps must be at least 1, or -1 to leave it to --num_train_epochs.")
        if self.eval_dataset is not None and self.eval_fraction:
            raise UserError("--eval_dataset and --eval_fraction both say what to evaluate on. Drop one.")
        if self.prompts_per_step and (self.per_device_train_batch_size or self.gradient_accumulation_steps):
            raise UserError(
                "--prompts_per_step sets the size of a step, and so do --per_device_train_batch_size and "
                "--gradient_accumulation_steps. Use one way. For memory, set --max_tokens_per_microbatch."
            )
        if self.warmup_steps and self.lr_scheduler_type == "constant":
            raise UserError("The constant schedule has no warm-up. Use --lr_scheduler_type constant_with_warmup.")
        if self.eval_fraction and self.eval_strategy == "no":
            raise UserError("--eval_fraction holds out rows that --eval_strategy no would never use. Drop one.")
        if self.load_in_4bit and self.use_peft is False:
            raise UserError("4-bit weights cannot be trained, so --load_in_4bit needs LoRA. Drop --use_peft false.")
        if self.max_staleness and not self.vllm_importance_sampling_correction:
            raise UserError("--max_staleness needs --vllm_importance_sampling_correction. Switch that on.")
        if self.eval_steps and self.eval_strategy == "epoch":
            warnings.warn("--eval_steps has no effect with --eval_strategy epoch.", stacklevel=4)
        if self.use_peft is False and self._lora != Lora():
            warnings.warn("The --lora flags have no effect with --use_peft false.", stacklevel=4)

    @property
    def _lora(self) -> Lora:
        return Lora(self.lora_r, self.lora_alpha, self.lora_target_modules)

    def rollout_options(self) -> RolloutOptions:
        """A limit that is left open has its default for a CPU here. The memory plan may set another."""
        values = {item.name: getattr(self, item.name) for item in fields(RolloutOptions)}
        return RolloutOptions(**{name: value for name, value in values.items() if value is not None})

    def sharder_options(self) -> Options:
        use_peft = (self._lora != Lora() or self.load_in_4bit) if self.use_peft is None else self.use_peft
        same_names = {item.name: getattr(self, item.name) for item in fields(Options) if item.name != "lora"}
        return Options(lora=self._lora if use_peft else None, **same_names)
