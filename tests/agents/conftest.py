import pytest

from algos import GRPO
from tests import tiny
from tests.agents.scripted import Scripted


@pytest.fixture
def play(run, monkeypatch):
    """One step of two rows with two episodes each, in which the model writes the turns of `script`."""

    def play(*script, **overrides):
        monkeypatch.setattr(Scripted, "script", script or ("Done.",))
        settings = {
            "model": tiny.make_model(max_position_embeddings=2048),
            "rollout": "tests.agents.scripted:Scripted",
            "reward_funcs": [],
            "max_completion_length": 600,
            "prompts_per_step": 2,
            "num_generations": 2,
        }
        return run(GRPO(), **settings | overrides)

    return play
