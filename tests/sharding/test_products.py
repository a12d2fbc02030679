"""Linear layers on oneDNN, made to serve a tiny model on any CPU."""

import pytest
import torch
from safetensors.torch import load_file

from algos import DPO, GRPO
from sharding.models import products
from tests import plain, tiny

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    calls, product = [], products.product
    monkeypatch.setattr(products, "product", lambda *factors: calls.append(factors[1].shape) or product(*factors))
    monkeypatch.setattr(products, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(products, "SMALLEST", 0)
    monkeypatch.setattr(products, "BLOCK", 50)
    return calls


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma2", "gpt_neox", "qwen2_moe"])
@pytest.mark.parametrize("settings", [{}, {"gradient_checkpointing": True}, {"lora_r": 2}], ids=str)
def test_the_update_is_that_of_torchs_own_product(run, calls, kind, settings):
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
    assert products.multiply_with_onednn(model)
    found, expected = (plain.gradient(x, plain.group_logps(x, groups).sum()) for x in (model, truth))
    assert plain.relative_error(found, expected) < 1e-5


def test_a_reference_that_is_let_go_is_left_as_it_was_built(run):
    reference = tiny.make_model()
    run(DPO(), ref_model=reference, precompute_ref_log_probs=True)
    assert not any("forward" in vars(module) for module in reference.modules())


def test_a_product_that_fails_its_check_is_not_used_and_the_log_says_so(monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr(products, "_weight_gradient", lambda gradient, x: 1.01 * gradient.T @ x)
    assert products.multiply_with_onednn(tiny.make_model()) == []
    assert "failed its check" in caplog.text
