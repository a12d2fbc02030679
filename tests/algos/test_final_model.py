"""A run that ends in NaN leaves a checkpoint, and no final model."""

import math
from dataclasses import dataclass

import pytest
import torch

from algos import DPO, GRPO
from tests import tiny


def overflowing(base, after_step):
    """An algorithm, and a model that from that step's update on gives NaN after a `?`, which every prompt has.

    Like a model whose activations overflow in long sequences, it still does well on a few random tokens.
    """
    model = tiny.make_model()
    question_mark = tiny.make_tokenizer().convert_tokens_to_ids("?")
    weights_at_step = {}

    @dataclass(kw_only=True)
    class Watched(base):
        def collect(self, step):
            weights_at_step[step.number] = model.lm_head.weight.detach().clone()
            return super().collect(step)

    def overflow(_, inputs, embeddings):
        last_good = weights_at_step.get(after_step)
        if last_good is None or torch.equal(last_good, model.lm_head.weight):
            return embeddings
        return embeddings.masked_fill(inputs[0][..., None] == question_mark, math.nan)

    model.model.embed_tokens.register_forward_hook(overflow)
    return Watched(), model


@pytest.mark.parametrize("bad_steps", [0, 1, 2])
@pytest.mark.parametrize("base", [DPO, GRPO])
def test_a_model_that_gives_nan_on_its_rows_is_not_saved(run, tmp_path, base, bad_steps):
    algorithm, model = overflowing(base, after_step=2)
    with pytest.raises(FloatingPointError, match="weights give NaN or inf too"):
        run(algorithm, model=model, max_steps=2 + bad_steps, learning_rate=0.01, output_dir=tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    assert (tmp_path / f"checkpoint-{2 + bad_steps}").exists()


@pytest.mark.parametrize("base", [DPO, GRPO])
def test_resuming_from_the_last_step_does_not_save_it_either(run, tmp_path, base):
    algorithm, model = overflowing(base, after_step=1)
    settings = {"learning_rate": 0.01, "output_dir": tmp_path, "resume_from_checkpoint": True}
    start = {name: weight.clone() for name, weight in model.state_dict().items()}
    for _ in range(2):
        model.load_state_dict(start)
        with pytest.raises(FloatingPointError, match="last update was too large"):
            run(algorithm, model=model, **settings)
    assert not (tmp_path / "model.safetensors").exists()


@dataclass(kw_only=True)
class NanLossAfterTwoSteps(DPO):
    def collect(self, step):
        self.factor = math.nan if step.number > 2 else 1
        return step.rows

    def loss(self, batch):
        return {"loss": super().loss(batch)["loss"] * self.factor}


def test_one_bad_last_step_is_skipped_and_two_stop_the_run(run, tmp_path):
    assert (run(NanLossAfterTwoSteps(), max_steps=3, learning_rate=0.01).output_dir / "model.safetensors").exists()
    with pytest.raises(FloatingPointError, match=r"Steps 3 to 4 .*last good weights"):
        run(NanLossAfterTwoSteps(), max_steps=4, learning_rate=0.01, output_dir=tmp_path / "two")
    assert not (tmp_path / "two/model.safetensors").exists()
