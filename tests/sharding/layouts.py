"""Running the same training in one process and on several ranks, and comparing the two."""

import json
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from algos import train
from sharding import Sharder
from tests import plain, tiny

SHARDERS = ["ddp", "fsdp2", "zero2", "zero3"]
SPLIT = ["fsdp2", "zero3"]  # those that split the weights
# By default ZeRO-3 would keep a tiny model wholly gathered.
STRICT_ZERO3 = {
    "stage": 3,
    "stage3_param_persistence_threshold": 0,
    "stage3_prefetch_bucket_size": 1000,
    "stage3_max_reuse_distance": 0,
    "stage3_max_live_parameters": 20000,
}
SMALL_BUCKETS = {"reduce_bucket_size": 5000, "allgather_bucket_size": 5000}


def deepspeed_json(folder, stage):
    zero = STRICT_ZERO3 if stage == 3 else {"stage": stage}
    (folder / f"zero{stage}.json").write_text(json.dumps({"zero_optimization": zero | SMALL_BUCKETS}))
    return str(folder / f"zero{stage}.json")


def held(weight):
    """The numbers of this weight that are in this rank, as torch and DeepSpeed tell it."""
    if hasattr(weight, "ds_tensor"):
        return weight.ds_tensor.numel() + weight.data.numel()
    return weight.to_local().numel() if hasattr(weight, "to_local") else weight.numel()


def share_held(model):
    return sum(map(held, model.module.parameters())) / sum(weight.numel() for weight in model.outline.parameters())


@contextmanager
def watched():
    """What this rank holds at the end of a run, as shares of the whole."""
    seen, references = {}, []
    reference, save = Sharder.reference, Sharder.save

    def spy_reference(self, *args, **kwargs):
        references.append(reference(self, *args, **kwargs))
        return references[-1]

    def spy_save(self, *args):
        seen["policy"] = share_held(self.policy)
        seen["reference"] = share_held(references[0]) if references else None
        trained = sum(weight.numel() for weight in self.policy.outline.parameters() if weight.requires_grad)
        seen["optimizer"] = sum(held(state["exp_avg"]) for state in self.optimizer.state.values() if state) / trained
        save(self, *args)

    with patch.object(Sharder, "reference", spy_reference), patch.object(Sharder, "save", spy_save):
        yield seen


@dataclass
class Outcome:
    folder: Path
    held: list  # by rank

    @property
    def weights(self):
        return {name: x for file in self.folder.glob("*.safetensors") for name, x in load_file(file).items()}

    @property
    def metrics(self):
        rows = plain.read_lines(self.folder / "metrics.jsonl")
        return [{name: x for name, x in plain.without_timings(row).items() if x is not None} for row in rows]

    @property
    def samples(self):
        path = self.folder / "completions.jsonl"
        return plain.read_lines(path) if path.exists() else None

    def assert_same(self, expected, within=1e-5):
        for found, sample in zip(self.samples or [], expected.samples or [], strict=True):
            # An advantage can have log-probs or values in it, and so their rounding.
            assert found == sample | {"advantage": pytest.approx(sample["advantage"], abs=within)}
        torch.testing.assert_close(self.weights, expected.weights, rtol=0, atol=within)
        for found, row in zip(self.metrics, expected.metrics, strict=True):
            assert found == pytest.approx(row, rel=1e-3, abs=1e-4)


def job(algorithm, model_dir, folder, **overrides):
    """Three AdamW steps of 5 prompts, in micro-batches so small that the ranks get different numbers of them."""
    settings = {
        "model": model_dir,
        "dataset": tiny.PAIRS,
        "output_dir": folder,
        "prompts_per_step": 5,
        "max_steps": 3,
        "learning_rate": 1e-3,
        "adam_epsilon": 1e-4,  # at 1e-8, a gradient that is all rounding error would move its weight by a whole step
        "weight_decay": 0.1,
        "max_tokens_per_microbatch": 90,
        "use_cpu": True,
        "disable_tqdm": True,
        "write_report": False,
    }
    if algorithm.needs_rewards:
        settings |= {"dataset": tiny.QUESTIONS, "reward_funcs": [tiny.spread_reward], "max_completion_length": 8}
    settings |= overrides
    if settings.get("sharding", "").startswith("zero") and "deepspeed" not in settings:
        settings["deepspeed"] = deepspeed_json(folder.parent, int(settings["sharding"][-1]))

    def work():
        with watched() as seen:
            train(algorithm, **settings)
        return seen

    return work
