"""SFT gives one process's weights and metrics under the Sharders that split the weights."""

import pytest

from algos import SFT
from tests import tiny
from tests.sharding.layouts import SPLIT

ROWS = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in tiny.PAIRS]


@pytest.mark.parametrize("sharding", SPLIT)
@pytest.mark.parametrize(
    ("algorithm", "lora"),
    [(SFT(completion_only_loss=False, log_token_accuracy=True), False), (SFT(), True)],
    ids=["throughout", "completions-lora"],
)
def test_two_ranks_give_one_processs_result(same_as_alone, algorithm, lora, sharding):
    system = "Reply in few words, and be exact."
    found = same_as_alone(
        algorithm, dataset=ROWS, eval_dataset=ROWS[:3], system_prompt=system, sharding=sharding, use_peft=lora
    )
    assert [rank["policy"] for rank in found.held] == pytest.approx([0.5, 0.5], abs=0.01)
    assert found.metrics[-1]["eval_loss"] < found.metrics[0]["eval_loss"]
