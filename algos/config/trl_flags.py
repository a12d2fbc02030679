"""The flags of TRL 1.20 that this library lacks: which are harmless here, and what to use for the others."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

from sharding import UserError

# They tune TRL's speed, memory or logs, and leave its result as it is.
_HARMLESS = """
    attn_implementation batch_eval_metrics bf16_full_eval cache_implementation dataloader_in_order
    dataloader_multiprocessing_context dataloader_num_workers dataloader_persistent_workers dataloader_pin_memory
    dataloader_prefetch_factor dataset_num_proc dataset_streaming ddp_backend ddp_broadcast_buffers ddp_bucket_cap_mb
    ddp_find_unused_parameters ddp_static_graph debug do_eval do_predict do_train enable_jit_checkpoint
    eval_accumulation_steps eval_do_concat_batches eval_use_gather_object gradient_checkpointing_kwargs
    ignore_bias_buffers include_for_metrics include_num_input_tokens_seen label_names length_column_name
    liger_kernel_config local_rank log_level log_level_replica log_multimodal log_on_each_node log_unique_prompts
    logging_dir logging_first_step logging_nan_inf_filter logging_strategy num_completions_to_print pad_to_multiple_of
    pad_token padding_free per_device_eval_batch_size precompute_ref_batch_size prediction_loss_only
    skip_memory_metrics tf32 torch_compile_backend torch_compile_mode torch_empty_cache_steps
    transformers_continuous_batching_config use_cache use_liger_kernel use_transformers_continuous_batching
    use_transformers_paged streaming generate_during_eval padding_value eval_packing
"""
# What to use, for flags that change the result. After `=` is a value that asks for what happens here anyway.
_ADVICE = {
    "Use --rollout vllm, --rollout vllm-server or --rollout torch.": "use_vllm=false vllm_mode vllm_model_impl=vllm",
    "Use --vllm_server_base_url.": "vllm_server_host vllm_server_port",
    "Use --sharding fsdp2 (docs/sharding.md).": "fsdp fsdp_config parallelism_config accelerator_config",
    "Use --bf16. Weights are trained in float32, and --save_dtype sets the final model's type.": (
        "fp16=false fp16_full_eval=false dtype=float32 torch_dtype=float32 cast_lm_head_to_fp32=false"
    ),
    "Use --max_tokens_per_microbatch or --gradient_checkpointing to save memory.": (
        "auto_find_batch_size=false activation_offloading=false"
    ),
    "Use --prompts_per_step for the size of a batch, and --num_iterations to reuse it.": (
        "generation_batch_size steps_per_generation dataloader_drop_last=false"
    ),
    "Use --warmup_steps, which below 1 is a share of the run.": "warmup_ratio=0",
    "Use --lr_scheduler_type and --warmup_steps.": "lr_scheduler_kwargs",
    "Use --optim, the --adam flags and --weight_decay.": "optim_args optim_target_modules",
    "Use --seed and --shuffle_dataset.": "data_seed train_sampling_strategy=random full_determinism=false",
    "Use --save_steps, where 0 is off. A checkpoint is always complete, and a resume exact.": (
        "save_strategy=steps save_only_model=false save_on_each_node=false ignore_data_skip=false "
        "restore_callback_states_from_checkpoint=false"
    ),
    "Use --eval_on_start and --eval_steps.": "eval_delay=0",
    "Use --temperature, --top_p, --top_k, --min_p and --repetition_penalty.": "generation_kwargs",
    "Use the reward regex_format.": "vllm_structured_outputs_regex",
    "Use --max_length, which cuts the ends of answers.": "truncation_mode=keep_start",
    "Use --load_in_4bit, which is NF4.": (
        "load_in_8bit=false bnb_4bit_quant_type=nf4 use_bnb_nested_quant=false bnb_4bit_quant_storage"
    ),
    "Use --push_to_hub, which sends the final model. Log in with `hf auth login` or HF_TOKEN.": (
        "hub_token hub_strategy=end hub_always_push=false hub_revision log_completions_hub_repo"
    ),
    "Use trackio's own environment variables.": "trackio_space_id trackio_bucket_id trackio_static_space_id",
    "Drop it: dropout and noise are always off.": "lora_dropout=0 disable_dropout=true neftune_noise_alpha",
    "Drop it: the command decides whether the adapter is for a language model or a classifier.": (
        "lora_task_type=task"
    ),
    "Drop it: a sample is one turn, with no tool calls.": "max_tool_calling_iterations",
    "Make that adapter with peft, save it, and give its folder as --model.": (
        "lora_target_parameters lora_modules_to_save use_rslora=false use_dora=false"
    ),
    "Load the model as you want it, and pass the object to train() in Python.": (
        "model_init_kwargs model_revision=main trust_remote_code=false"
    ),
    "Choose another --loss_type, or write that loss as an Algorithm (docs/custom-algorithm.md).": (
        "average_tokens_across_devices=true label_smoothing_factor=0 alpha=0"
    ),
    "Use --loss_type simpo sft, and give this as the second of --loss_weights.": "cpo_alpha=0",
    "Rows are always packed, and cut at --max_length. Split long texts into rows first.": "packing_strategy=bfd",
    "A turn ends with the chat template's own token. Give another template with --chat_template.": "eos_token",
    "To train on your own token ids, override `encode` (docs/custom-algorithm.md).": "dataset_kwargs",
    "Load the teacher as you want it, and pass the object to Distill() in Python.": (
        "teacher_model_revision=main teacher_model_init_kwargs"
    ),
    "Use a decoder-only model.": "is_encoder_decoder=false",
    "Use a fixed --entropy_coef, with an algorithm that has that flag.": (
        "use_adaptive_entropy=false entropy_coef_min=0 entropy_coef_max=1 entropy_coef_delta=0.005 entropy_target=0.2"
    ),
    # An algorithm that has one of these as a flag never gets here.
    "It is a flag of another algorithm (docs/flags.md). Drop it, or use that algorithm.": (
        "delta sapo_temperature_neg=1.05 sapo_temperature_pos=1 vespo_k_pos=2 vespo_lambda_pos=3 vespo_k_neg=3 "
        "vespo_lambda_neg=2 top_entropy_quantile=1 entropy_coef=0 off_policy_mask_threshold "
        "use_bias_correction_kl=true multi_objective_aggregation=sum_then_normalize ld_alpha "
        "f_divergence_type=reverse_kl f_alpha_divergence_coef=0.5 use_weighting=false discopop_tau=0.05"
    ),
}
_SPELLINGS = {
    "false": ("false", "no", "off", "0"),
    "true": ("true", "yes", "on", "1"),
    "task": ("causal_lm", "seq_cls"),
}
_UNSET = ("none", "", "{}", "[]")


@dataclass(frozen=True)
class _Refusal:
    harmless_value: str
    advice: str

    def accepts(self, value: Any) -> bool:
        spelled = str(value).lower().removesuffix(".0")
        return spelled in _UNSET or spelled in _SPELLINGS.get(self.harmless_value, [self.harmless_value])


def _read_refusals() -> dict[str, _Refusal]:
    refusals = {}
    for advice, entries in _ADVICE.items():
        for entry in entries.split():
            name, _, harmless_value = entry.partition("=")
            refusals[name] = _Refusal(harmless_value, advice)
    return refusals


_REFUSALS = _read_refusals()
TRL_ONLY_FLAGS = frozenset({*_HARMLESS.split(), *_REFUSALS})


def ignore_or_refuse(name: str, value: Any) -> None:
    """Ignore one of `TRL_ONLY_FLAGS` if this value changes no result. Otherwise raise, and say what to use."""
    refusal = _REFUSALS.get(name)
    if refusal is None:
        warnings.warn(f"TRL's --{name} has no effect here.", stacklevel=4)
    elif not refusal.accepts(value):
        raise UserError(f"TRL's --{name} is not a setting here. {refusal.advice}")
