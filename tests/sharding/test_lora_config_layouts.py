"""An adapter of any kind gives the same result in every layout."""

import pytest

from algos import GRPO
from sharding import UserError
from tests.algos.test_lora_config import CASES, COMMON
from tests.sharding.layouts import SPLIT

ALGORITHM = GRPO(beta=0.1, num_generations=2)


@pytest.mark.parametrize("sharding", SPLIT)
@pytest.mark.parametrize("case", ["dora", "saved modules", "experts", "biases"])
def test_an_adapter_is_trained_as_in_one_process(same_as_alone, saved_model, case, sharding):
    model, fields = CASES[case]
    same_as_alone(ALGORITHM, model=saved_model(**model), peft_config=COMMON | fields, max_steps=2, sharding=sharding)


def test_an_adapter_that_decomposes_its_base_is_refused_on_two_ranks(on_ranks):
    with pytest.raises(UserError, match="needs them unsharded"):
        on_ranks(ALGORITHM, peft_config={"init_lora_weights": "pissa"})
