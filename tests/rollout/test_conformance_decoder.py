"""The conformance check tries the built-in sampler as a run would set it up."""

import pytest

from algos import GRPO
from rollout.conformance import check


@pytest.mark.parametrize(("kind", "decoder"), [("llama", "continuous batching"), ("bloom", "own")])
def test_the_check_uses_the_decoder_that_training_does(run, saved_model, caplog, kind, decoder):
    caplog.set_level("INFO")
    model = str(saved_model(kind))
    run(GRPO(num_generations=2), model=model, use_cpu=False, bf16=False)
    assert len(list(check("torch", model, filters=False))) == 2
    trained, checked = [message for message in caplog.messages if message.startswith("Rollout: torch")]
    assert checked == trained
    assert decoder in checked
