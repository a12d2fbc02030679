import itertools
import json
import os
import sys
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import settings

if "--rehearse-gpu" in sys.argv and not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, and transformers imports Triton

from algos import train
from tests import gpu_stand_ins, plain, tiny
from tests.ranks import Pool

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tiny models only lose by more


def pytest_addoption(parser):
    parser.addoption("--rehearse-gpu", action="store_true", help="without a GPU, run its tests on stand-in kernels")


@pytest.fixture(autouse=True)
def _gpu_or_rehearsal(request):
    if not request.node.get_closest_marker("gpu") or torch.cuda.is_available():
        return
    if not request.config.getoption("--rehearse-gpu"):
        pytest.skip("no CUDA device")
    request.getfixturevalue("as_on_a_gpu")


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    gpu_stand_ins.install(monkeypatch)


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.make_tokenizer()


@pytest.fixture(scope="session")
def model_dir(saved_model):
    return saved_model()


@pytest.fixture
def jsonl(tmp_path):
    def write(rows, name="rows.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write


@dataclass
class Run:
    model: object
    metrics: list
    output_dir: Path

    @property
    def samples(self):
        return plain.read_lines(self.output_dir / "completions.jsonl")

    @property
    def weights(self):
        return plain.weights(self.model)

    def assert_update(self, loss_of, model=None):
        """One SGD step at rate 1 has subtracted the gradient of `loss_of(model)`."""
        model = model or tiny.make_model()
        assert plain.relative_error(plain.weights(model) - self.weights, plain.gradient(model, loss_of(model))) < 1e-4


@pytest.fixture
def run(tmp_path, tokenizer):
    """Train a tiny model. By default one SGD step at rate 1, so that the weights change by minus the gradient."""
    numbers = itertools.count()

    def run(algorithm, **overrides):
        settings = {
            "model": tiny.make_model(),
            "tokenizer": tokenizer,
            "dataset": tiny.PAIRS,
            "output_dir": tmp_path / f"run{next(numbers)}",
            "prompts_per_step": 3,
            "max_steps": 1,
            "optim": "sgd",
            "learning_rate": 1.0,
            "lr_scheduler_type": "constant",
            "max_grad_norm": 0,
            "shuffle_dataset": False,
            "use_cpu": True,
            "disable_tqdm": True,
            "write_report": False,
        }
        if algorithm.needs_rewards:
            settings |= {"dataset": tiny.QUESTIONS, "reward_funcs": [tiny.spread_reward], "max_completion_length": 8}
        settings |= overrides
        result = train(algorithm, **settings)
        return Run(settings["model"], result.metrics, result.output_dir)

    return run


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    with closing(Pool(2, tmp_path_factory)) as pool:
        yield pool


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory, tokenizer):
    """The folder of a tiny model, with its tokenizer."""

    @cache
    def save(kind="llama", **overrides):
        folder = tmp_path_factory.mktemp(kind)
        tiny.make_model(kind, **overrides).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    return save
