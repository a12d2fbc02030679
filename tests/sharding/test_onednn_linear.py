"""Linear layers on oneDNN, made to serve a tiny model on any CPU."""

import pytest
import torch
from safetensors.torch import load_file

from algos import GRPO
from sharding import Ranks, SharderOptions, make_sharder
from sharding.cpu import onednn_linear
from tests import plain, tiny

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    calls, onednn_matmul = [], onednn_linear.onednn_matmul
    monkeypatch.setattr(
        onednn_linear, "onednn_matmul", lambda *factors: calls.append(factors[1].shape) or onednn_matmul(*factors)
    )
    monkeypatch.setattr(onednn_linear, "onednn_is_faster", lambda: True)
    monkeypatch.setattr("algos.trainer.throughput.matmul_rate", lambda *_: 1.0)  # its matmuls would count as calls
    monkeypatch.setattr(onednn_linear, "SMALLEST", 0)
    monkeypatch.setattr(onednn_linear, "BLOCK", 50)
    return calls


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma2", "gpt_neox", "qwen2_moe"])
@pytest.mark.parametrize("settings", [{}, {"gradient_checkpointing": True}, {"lora_r": 2}], ids=str)
def test_the_update_is_that_of_torchs_own_matmul(run, calls, kind, settings):
    def update(fast):
        model = tiny.make_model(kind)
        folder = run(GRPO(beta=0.1), model=model, fast_kernels=fast, **settings).output_dir
        assert not any("forward" in vars(module) for module in model.modules())
        [file] = folder.glob("*.safetensors")
        return torch.cat([x.flatten() for _, x in sorted(load_file(file).items())])

    expected = update(False)
    assert not calls
    torch.testing.assert_close(update(True), expected, rtol=1e-4, atol=1e-5)
    assert len(calls) > 50


def test_the_gradient_is_plain_torchs():
    model, truth, groups = tiny.make_model("qwen2"), tiny.make_model("qwen2"), tiny.random_groups()
    assert onednn_linear.patch_onednn_linear(model)
    found, expected = (plain.gradient(x, plain.group_logps(x, groups).sum()) for x in (model, truth))
    assert plain.relative_error(found, expected) < 1e-5


def test_discarding_a_reference_undoes_its_patches_and_keeps_the_policys():
    def patched(model):
        return sum("forward" in vars(module) for module in model.module.modules())

    with Ranks(use_cpu=True) as ranks, make_sharder(SharderOptions(), ranks) as sharder:
        sharder.load_policy(tiny.make_model())
        reference = sharder.reference(tiny.make_model(seed=1))
        policys_patches = patched(sharder.policy)
        assert policys_patches > 0
        assert patched(reference) > 0

        sharder.discard(reference)

        assert patched(reference) == 0
        assert patched(sharder.policy) == policys_patches


def test_a_matmul_that_fails_its_check_is_not_used_and_the_log_says_so(monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr(onednn_linear, "_weight_gradient", lambda gradient, x: 1.01 * gradient.T @ x)
    assert onednn_linear.patch_onednn_linear(tiny.make_model()) == []
    assert "failed its check" in caplog.text
