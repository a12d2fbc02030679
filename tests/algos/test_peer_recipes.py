"""Recipes that were written for TRL train unchanged, with the steps that TRL takes."""

import json
import re
import shlex
from collections import defaultdict
from dataclasses import fields

import pytest
import yaml
from datasets import Dataset

from algos import GRPO
from tests import plain, tiny
from tests.peer_recipes import RECIPES, rows_for

trl = pytest.importorskip("trl", reason="the development extras are not installed")
pytestmark = pytest.mark.filterwarnings("ignore:TRL's settings")

SETTLED = {
    "qlora": {"warmup_steps": 0.2, "save_dtype": "bfloat16", "optim": "paged_adamw_32bit", "load_in_4bit": True},
    "anchored": {"model_revision": None, "datasets": None, "lr_scheduler_kwargs": {"min_lr_rate": 0.3}},
    "supervised": {"max_length": 128, "eval_strategy": "no"},
    "sequence ratios": {"lora_target_modules": ["k_proj", "o_proj"], "bf16": True, "generation_batch_size": 18},
    "low rank": {"rollout": "auto", "completions_per_step": 3},
}


@pytest.mark.parametrize("name", SETTLED)
def test_a_recipe_trains_two_steps(name, model_dir, tmp_path):
    recipe = RECIPES[name]
    recipe.algorithm.main([*recipe.command(model_dir, tmp_path), "--max_steps", "2", "--use_cpu"])
    assert [line["step"] for line in plain.read_lines(tmp_path / "run/metrics.jsonl")] == [1, 2]
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert {key: config[key] for key in SETTLED[name]} == SETTLED[name]
    assert len(list((tmp_path / "run").glob("*model.safetensors"))) == 1
    if name == "qlora":
        assert json.loads((tmp_path / "run/adapter_config.json").read_text())["r"] == 4


def row_number(tokenizer, ids):
    return int(re.search(r"Row (\d+)", tokenizer.decode(ids))[1])


def our_steps(recipe, arguments, folder, tokenizer, monkeypatch):
    """The learning rate of each step, and the row of each of its sequences."""
    rows = []

    def record(self, groups, forward):
        sequences = [group.prompt_ids + completion.ids for group in groups for completion in group.completions]
        rows.append([row_number(tokenizer, ids) for ids in sequences])
        return {}

    monkeypatch.setattr(recipe.algorithm, "step_statistics", record)
    recipe.algorithm.main([*arguments, "--overwrite_output_dir", "--write_report", "false"])
    return [line["learning_rate"] for line in plain.read_lines(folder / "run/metrics.jsonl")], rows


def trls_config(recipe, folder):
    """The recipe's own schedule and sizes, with none of the rest that needs a GPU or the Hub."""
    config_class = getattr(trl, f"{recipe.algorithm.__name__}Config")
    given = dict(recipe.file or {})
    for name, value in re.findall(r"--(\w+) ([^- ]\S*)", " ".join(shlex.split(recipe.flags))):
        given[name] = float(value) if name == "learning_rate" else yaml.safe_load(value)
    given["warmup_steps"] = given.get("warmup_ratio", 0)  # its name since transformers 5
    wanted = re.compile(r"lr_.*|.*batch_size|.*_steps|steps_per.*|num_.*|learning_rate|seed|max_completion_length")
    settings = {item.name: given[item.name] for item in fields(config_class) if item.name in given}
    settings = {name: value for name, value in settings.items() if wanted.fullmatch(name)}
    quiet = {"save_strategy": "no", "logging_steps": 1, "report_to": "none", "disable_tqdm": True}
    plain_cpu = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    return config_class(**settings | quiet | plain_cpu, output_dir=str(folder / "trl"))


def trls_steps(recipe, config, rows, model_dir, tokenizer):
    drawn = defaultdict(list)

    class Recording(getattr(trl, f"{recipe.algorithm.__name__}Trainer")):
        def compute_loss(self, model, inputs, *args, **kwargs):
            sequences = inputs["prompt_ids" if recipe.algorithm is GRPO else "input_ids"]
            drawn[self.state.global_step] += [row_number(tokenizer, ids) for ids in sequences]
            return super().compute_loss(model, inputs, *args, **kwargs)

    rewards = {"reward_funcs": tiny.spread_reward} if recipe.algorithm is GRPO else {}
    trainer = Recording(model=str(model_dir), args=config, train_dataset=Dataset.from_list(rows), **rewards)
    trainer.train()
    return [line["learning_rate"] for line in trainer.state.log_history[:-1]], list(drawn.values())


def by_generation(steps, config):
    """Each library shuffles a generation in its own way, before it cuts that into steps."""
    count = (getattr(config, "steps_per_generation", None) or 1) // config.gradient_accumulation_steps or 1
    return [
        sorted(row for step in steps[first : first + count] for row in step) for first in range(0, len(steps), count)
    ]


@pytest.mark.parametrize("name", ["reasoning", "qlora", "anchored", "sequence ratios", "low rank"])
def test_the_learning_rate_and_the_rows_of_each_step_are_trls(name, model_dir, tokenizer, tmp_path, monkeypatch):
    recipe = RECIPES[name]
    config = trls_config(recipe, tmp_path)
    their_rates, their_rows = trls_steps(recipe, config, rows_for(recipe.algorithm), model_dir, tokenizer)
    assert len(set(their_rates)) > 4

    arguments = [*recipe.command(model_dir, tmp_path), "--use_vllm", "false", "--use_cpu"]
    rates, rows = our_steps(recipe, arguments, tmp_path, tokenizer, monkeypatch)
    assert rates == their_rates
    assert list(map(len, rows)) == list(map(len, their_rows))

    _, rows = our_steps(recipe, [*arguments, "--data_seed", str(config.seed)], tmp_path, tokenizer, monkeypatch)
    assert by_generation(rows, config) == by_generation(their_rows, config)
