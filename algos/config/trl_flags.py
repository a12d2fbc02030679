"""What becomes of each setting of TRL, open-r1 and the alignment handbook that is not a flag here.

A flag of the run wins over an entry of the same name. docs/from-trl.md is generated from these tables.
"""

from __future__ import annotations

from dataclasses import dataclass

from rewards import OPEN_R1_PARAMETERS

# Other names for a setting, with its value as it is.
RENAMED = {
    "dataset_prompt_column": "prompt_column",
    "evaluation_strategy": "eval_strategy",
    "hub_model_revision": "hub_revision",
    "max_seq_length": "max_length",
    "no_cuda": "use_cpu",
    "text_column": "dataset_text_field",
    "torch_dtype": "dtype",
    "ulysses_sequence_parallel_size": "sequence_parallel_size",  # verl's
    "vllm_guided_decoding_regex": "vllm_structured_outputs_regex",
    "vllm_max_model_len": "vllm_max_model_length",
    "wandb_project": "project",
}

# translators.py has a function for each of these, or imports one.
TRANSLATED = {
    "accelerator_config": "`split_batches` divides `--per_device_train_batch_size` by the ranks",
    "cpo_alpha": "With `simpo`, adds the loss `sft` with this weight in `--loss_weights`",
    "dataset_configs": "The `name` of each entry in `--datasets`",
    "dataset_mixer": "`--datasets`",
    "dataset_mixture": "`--datasets`",
    "dataset_splits": "The `split` of each entry in `--datasets`",
    "dtype": "`--save_dtype`, and for bfloat16 `--bf16`. The weights train in float32",
    "env": "Sets these environment variables, as TRL's parser does. They are not stored in config.yaml",
    "fsdp": "`--sharding fsdp2`, with `--cpu_offload`, `--reshard_after_forward` or `--shard_group_size`",
    "fsdp_config": "`--cpu_offload`, `--reshard_after_forward` and `--gradient_checkpointing`",
    "parallelism_config": "`--sequence_parallel_size`, and under FSDP2 `--shard_group_size`. A `tp_size` is refused",
    "reward_model_name_or_path": "The first of `--reward_funcs`",
    "rpo_alpha": "Adds the loss `sft` with this weight in `--loss_weights`",
    "train_sampling_strategy": "`sequential` is `--shuffle_dataset false` where TRL then keeps the order",
    "use_vllm": "`--rollout vllm` or `vllm-server`, and with false `--rollout torch`",
    "vllm_mode": "With `use_vllm`, chooses between those two. Alone it has no effect, as in TRL",
    "vllm_model_impl": "`model_impl` in `--vllm_engine_kwargs`",
    "vllm_server_host": "`--vllm_server_base_url`, in server mode",
    "vllm_server_port": "`--vllm_server_base_url`, in server mode",
    "warmup_ratio": "`--warmup_steps`, which below 1 is a share of the run",
    **{name: f"`--reward_kwargs`, for the reward `{reward}`" for name, reward in OPEN_R1_PARAMETERS.items()},
}

# They tune TRL's speed, memory or logs, and leave what is learned as it is.
_HARMLESS = """
    attn_implementation batch_eval_metrics bf16_full_eval bnb_4bit_quant_storage cache_implementation
    dataloader_in_order dataloader_multiprocessing_context dataloader_num_workers dataloader_persistent_workers
    dataloader_pin_memory dataloader_prefetch_factor dataset_batch_size dataset_num_proc ddp_backend
    ddp_broadcast_buffers ddp_bucket_cap_mb ddp_find_unused_parameters ddp_static_graph debug do_eval do_predict
    do_train enable_jit_checkpoint eval_accumulation_steps eval_do_concat_batches eval_packing eval_use_gather_object
    fp16_full_eval generate_during_eval gradient_checkpointing_kwargs gradient_checkpointing_use_reentrant
    ignore_bias_buffers include_for_metrics include_num_input_tokens_seen include_tokens_per_second label_names
    label_pad_token_id length_column_name liger_kernel_config local_rank log_level log_level_replica log_multimodal
    log_on_each_node log_unique_prompts logging_dir logging_first_step logging_nan_inf_filter logging_strategy
    max_target_length num_completions_to_print pad_to_multiple_of pad_token padding_free padding_value
    per_device_eval_batch_size precompute_ref_batch_size prediction_loss_only preprocessing_num_workers save_safetensors
    skip_memory_metrics tf32 torch_compile_backend torch_compile_mode torch_empty_cache_steps
    transformers_continuous_batching_config use_cache use_flash_attention_2 use_liger use_liger_kernel use_liger_loss
    use_logits_to_keep use_transformers_continuous_batching use_transformers_paged vllm_device vllm_dtype
    vllm_enable_prefix_caching vllm_enforce_eager wandb_log_unique_prompts
"""

# In the tables below, a value after `=` asks for what happens here anyway, and is accepted without a word.
# These have no effect either, and the user is told what differs.
_DIFFERENCES = {
    "dropout stays off": "disable_dropout=true",
    "mixed precision is bf16, on a GPU that has it or with --bf16, and otherwise the run is in float32": "fp16=false",
    "with --bf16 the LM head multiplies in bf16, and its log-softmax is in float32": "cast_lm_head_to_fp32=false",
    "to save memory, use --max_tokens_per_microbatch or --gradient_checkpointing": "auto_find_batch_size=false",
    "a loss is always averaged over the tokens of all ranks": "average_tokens_across_devices=true",
    "--seed fixes every random choice, but torch is not told to use only deterministic kernels": (
        "full_determinism=false"
    ),
    "a checkpoint always has the optimizer's state, and is written once, to a folder that all nodes share": (
        "save_only_model=false save_on_each_node=false"
    ),
    "a resume always goes on at the next row, which takes no time": "ignore_data_skip=false",
    "a callback with `state_dict` is always restored": "restore_callback_states_from_checkpoint=false",
    "a step takes rows and not packs, and a row is cut at --max_length, never split or joined": "packing_strategy=bfd",
    "rows are not grouped by length, as nothing is padded": "group_by_length=false",
    "the command decides whether the adapter is for a language model or a classifier": "lora_task_type=causal_lm",
    "the samples stay in completions.jsonl, and are not sent to the Hub": "log_completions_hub_repo",
    "--push_to_hub sends only the final model": (
        "hub_strategy=end hub_always_push=false push_to_hub_revision=false overwrite_hub_revision=false"
    ),
    "no second, static Space is made after the run; trackio.freeze makes one": "trackio_static_space_id=false",
    "as in transformers, AdamW and SGD do not read it": "optim_target_modules",
    "this command starts no ranks; for several, run it under `accelerate launch` or torchrun": (
        "accelerate_config num_processes=1 num_machines=1"
    ),
    "the whole split is read before the first step; a slice such as train[:5%] trains on less of it": (
        "dataset_streaming=false streaming=false"
    ),
    "no benchmark is run": "benchmarks",
    "set WANDB_ENTITY or WANDB_RUN_GROUP in the environment": "wandb_entity wandb_run_group",
    "no empty system turn is added; --system_prompt gives one": "auto_insert_empty_system_msg=false",
}

_REFUSALS = {
    "It needs the log-probs of the whole vocabulary, which are not kept. Write that loss with `reduce_logits`.": (
        "label_smoothing_factor=0"
    ),
    "Noise in the embeddings would depend on how a step is split. Drop it.": "neftune_noise_alpha=0",
    "The only quantized base is 4-bit. Use --load_in_4bit.": "load_in_8bit=false",
    "The trainer's log-probs would not be those of a constrained sampler. Use the reward regex_format.": (
        "vllm_structured_outputs_regex"
    ),
    "Rows are always tokenized, so there is no `skip_prepare_dataset`. For your own token ids, override `encode`.": (
        "dataset_kwargs"
    ),
    "SGD has no momentum here. With AdamW it is accepted and has no effect, as in transformers.": "optim_args",
    "Use --loss_type simpo or orpo, which need no reference.": "reference_free=false",
    "Use a decoder-only model.": "is_encoder_decoder=false",
    # An algorithm that has one of these as a flag never gets here.
    "It is a flag of another algorithm (docs/flags.md). Drop it, or use that algorithm.": (
        "delta sapo_temperature_neg=1.05 sapo_temperature_pos=1 vespo_k_pos=2 vespo_lambda_pos=3 vespo_k_neg=3 "
        "vespo_lambda_neg=2 top_entropy_quantile=1 entropy_coef=0 off_policy_mask_threshold "
        "use_bias_correction_kl=true multi_objective_aggregation=sum_then_normalize ld_alpha "
        "f_divergence_type=reverse_kl f_alpha_divergence_coef=0.5 use_weighting=false discopop_tau=0.05 alpha=0 "
        "use_adaptive_entropy=false entropy_coef_min=0 entropy_coef_max=1 entropy_coef_delta=0.005 entropy_target=0.2 "
        "generation_kwargs truncation_mode=keep_start teacher_model_revision=main teacher_model_init_kwargs"
    ),
}


@dataclass(frozen=True)
class Ruling:
    """Why a setting is ignored or refused, and the value that asks for what happens anyway, if there is one."""

    reason: str
    harmless_value: str


def _by_name(table: dict[str, str]) -> dict[str, Ruling]:
    rulings = {}
    for reason, entries in table.items():
        for entry in entries.split():
            name, _, harmless_value = entry.partition("=")
            rulings[name] = Ruling(reason, harmless_value)
    return rulings


NO_EFFECT = _by_name({"": _HARMLESS} | _DIFFERENCES)
REFUSED = _by_name(_REFUSALS)
TRL_ONLY_FLAGS = frozenset({*RENAMED, *TRANSLATED, *NO_EFFECT, *REFUSED})
