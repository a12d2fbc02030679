"""Resident memory over 2,000 GRPO steps of a tiny model: python -m tests.checkpoints.long_run"""

import tempfile

import psutil
import torch

from algos import GRPO
from tests import tiny
from tests.checkpoints.tools import MOVING, trained

if __name__ == "__main__":
    sizes = {}

    def reward(completion_ids, trainer_state):
        sizes[trainer_state.global_step] = psutil.Process().memory_info().rss / 1e6
        return tiny.spread_reward(completion_ids)

    torch.set_num_threads(1)
    settings = {"max_steps": 2000, "save_steps": 100, "save_total_limit": 2, "eval_steps": 100, "logging_steps": 500}
    with tempfile.TemporaryDirectory() as folder:
        algorithm = GRPO(beta=0.1, num_generations=3, max_completion_length=6)
        own = {"tokenizer": tiny.make_tokenizer(), "reward_funcs": [reward]}
        trained(algorithm, tiny.make_model(), folder, **own, **settings, **MOVING)
    print(", ".join(f"{sizes[step]:.1f} MB at step {step}" for step in (200, 500, 1000, 1500, 2000)))
