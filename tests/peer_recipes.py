"""Configs with the keys that the recipes of open-r1, the alignment handbook and TRL's examples have."""

import json
import shlex
from dataclasses import dataclass

import yaml

from algos import DPO, GRPO, SFT


@dataclass(frozen=True)
class Recipe:
    algorithm: type
    file: dict | None = None
    flags: str = ""

    def command(self, model_dir, folder):
        """It overrides only the model, the data, the output, the Hub push and the trackers."""
        arguments = shlex.split(self.flags)
        if self.file:
            (folder / "recipe.yaml").write_text(yaml.safe_dump(self.file))
            arguments += ["--config", str(folder / "recipe.yaml")]
        (folder / "rows.json").write_text(json.dumps(rows_for(self.algorithm)))
        overrides = f"--model {model_dir} --dataset {folder}/rows.json --output_dir {folder}/run"
        return [*arguments, *overrides.split(), "--push_to_hub", "false", "--report_to", "none"]


def rows_for(algorithm, count=14):
    rows = []
    for number in range(count):
        question = [{"role": "user", "content": f"Row {number}: what is {number} + 1?"}]
        good, bad = ([{"role": "assistant", "content": text}] for text in (str(number + 1), "no"))
        forms = {
            GRPO: {"prompt": question, "task": question[0]["content"], "solution": str(number + 1)},
            DPO: {"prompt": question, "chosen": good, "rejected": bad},
            SFT: {"messages": question + good},
        }
        rows.append(forms[algorithm])
    return rows


_HANDBOOK = {
    "model_name_or_path": "org/model",
    "torch_dtype": "bfloat16",
    "attn_implementation": "flash_attention_2",
    "bf16": True,
    "gradient_checkpointing": True,
    "gradient_checkpointing_kwargs": {"use_reentrant": False},
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 3e-4,
    "warmup_ratio": 0.2,
    "num_train_epochs": 2,
    "output_dir": "out",
    "log_level": "warning",
    "logging_steps": 1,
    "push_to_hub": True,
    "save_total_limit": 2,
    "seed": 11,
}
_PUBLISHED = {
    "model_revision": "stage-2",
    "hub_strategy": "every_save",
    "logging_strategy": "steps",
    "overwrite_output_dir": True,
    "report_to": ["wandb"],
    "do_eval": False,
}
_SOURCE = {"id": "org/data", "config": "all", "columns": ["prompt", "chosen", "rejected"]}

RECIPES = {
    "reasoning": Recipe(
        GRPO,
        _HANDBOOK
        | _PUBLISHED
        | {
            "dataset_name": "org/sums",
            "dataset_prompt_column": "task",
            "system_prompt": "Think first.",
            "use_vllm": True,
            "hub_model_id": "reasoner",
            "log_completions": True,
            "logging_first_step": True,
            "lr_scheduler_type": "cosine",
            "max_prompt_length": 100,
            "max_completion_length": 5,
            "max_steps": -1,
            "num_generations": 2,
            "per_device_train_batch_size": 4,
            "per_device_eval_batch_size": 2,
            "reward_funcs": ["accuracy", "format", "tag_count"],
            "reward_weights": [2.0, 1.0, 0.5],
            "save_strategy": "epoch",
        },
    ),
    "qlora": Recipe(
        DPO,
        _HANDBOOK
        | {
            "use_peft": True,
            "load_in_4bit": True,
            "lora_r": 4,
            "lora_alpha": 8,
            "lora_dropout": 0.1,
            "lora_target_modules": ["q_proj", "down_proj"],
            "dataset_mixer": {"org/pairs": 0.5},
            "dataset_splits": ["train_pairs", "test_pairs"],
            "dataset_num_proc": 2,
            "beta": 0.2,
            "do_eval": True,
            "eval_strategy": "steps",
            "eval_steps": 3,
            "hub_model_id": "adapter",
            "lr_scheduler_type": "cosine",
            "max_length": 128,
            "max_prompt_length": 100,
            "optim": "paged_adamw_32bit",
            "per_device_eval_batch_size": 2,
            "save_strategy": "steps",
            "save_steps": 3,
        },
    ),
    "anchored": Recipe(
        DPO,
        _HANDBOOK
        | _PUBLISHED
        | {
            "trust_remote_code": True,
            "dataset_mixture": {"datasets": [_SOURCE | {"split": name, "weight": 0.5} for name in ("a", "b")]},
            "dataset_num_proc": 2,
            "eval_strategy": "no",
            "run_name": "anchored",
            "lr_scheduler_type": "cosine_with_min_lr",
            "lr_scheduler_kwargs": {"min_lr_rate": 0.3},
            "max_grad_norm": 0.5,
            "beta": 0.2,
            "loss_type": "apo_zero",
            "max_length": 4096,
            "padding_free": True,
            "save_strategy": "steps",
            "save_steps": 0.5,
            "use_liger_kernel": True,
        },
    ),
    "supervised": Recipe(
        SFT,
        _HANDBOOK
        | _PUBLISHED
        | {
            "dataset_mixture": {"datasets": [{"id": "org/chats", "columns": ["messages"]}], "seed": 1},
            "eos_token": "</s>",
            "evaluation_strategy": "no",
            "lr_scheduler_type": "linear",
            "max_seq_length": 128,
            "packing": False,
            "remove_unused_columns": True,
            "save_strategy": "no",
            "use_liger": True,
        },
    ),
    "sequence ratios": Recipe(
        GRPO,
        flags="--model_name_or_path org/model --output_dir out --learning_rate 2e-4 --torch_dtype bfloat16 "
        '--max_prompt_length 100 --max_completion_length 5 --use_peft --lora_target_modules "k_proj", "o_proj" '
        "--log_completions --per_device_train_batch_size 3 --num_generations 3 --importance_sampling_level sequence "
        "--epsilon 1e-3 --epsilon_high 2e-3 --beta 0 --loss_type grpo --gradient_accumulation_steps 2 "
        "--steps_per_generation 6 --reward_funcs think_format_reward accuracy_reward",
    ),
    "low rank": Recipe(
        GRPO,
        flags="--model_name_or_path org/model --dataset_name org/sums --output_dir out --learning_rate 2e-4 "
        "--lr_scheduler_type cosine --warmup_ratio 0 --max_grad_norm 0.5 --beta 0 --max_completion_length 5 "
        "--num_generations 6 --generation_batch_size 6 --gradient_accumulation_steps 3 "
        "--per_device_train_batch_size 1 --num_train_epochs 1 --lora_r 2 --lora_alpha 4 --lora_dropout 0 "
        "--lora_target_modules all-linear --vllm_mode colocate --save_strategy steps --save_steps 4 "
        "--save_total_limit 2 --logging_steps 1 --max_steps 6 --report_to none "
        "--reward_funcs trl.rewards.reasoning_accuracy_reward",
    ),
}
