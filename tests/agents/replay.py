"""A deterministic environment, and the update that plain torch makes of a run's logged episodes."""

from itertools import groupby

import torch

from tests import plain

EPISODE_SETTINGS = {"max_completion_length": 90, "max_turn_length": 6, "max_turns": 4, "num_generations": 4}


class Chatter:
    """Its replies, rewards and number of turns all depend on what the model writes."""

    def reset(self, answer):
        self.total = answer
        return f"Start at {answer}."

    def step(self, text):
        self.total += sum(text.encode())
        return "no" * (self.total % 3) + str(self.total), self.total % 7 / 7, self.total % 4 == 0


class FlakyChatter(Chatter):
    def step(self, text):
        observation, reward, done = super().step(text)
        if self.total % 11 == 0:
            raise OSError("The service is down.")
        return observation, reward, done


def grpo_loss(model, lines, group_size):
    """GRPO's loss at its first update, from nothing but the `lines` of completions.jsonl."""
    total = 0
    for _, numbered in groupby(enumerate(lines), key=lambda item: item[0] // group_size):
        scored = [line for _, line in numbered if line["reward"] is not None]
        rewards = torch.tensor([line["reward"] for line in scored])
        spread = rewards.std() if len(scored) > 1 else 0
        for line, advantage in zip(scored, (rewards - rewards.mean()) / (spread + 1e-4), strict=True):
            logps = plain.logps(model, line["prompt_ids"], line["completion_ids"])
            total -= advantage * (logps * torch.tensor(line["completion_mask"])).sum()
    return total / sum(sum(line["completion_mask"]) for line in lines)
