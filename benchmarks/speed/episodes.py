"""The `agent` workload's turns: an environment for policy-zoo, and a `rollout_func` that does the same for TRL.

TRL's `tools` would need a chat template with tool calls, and a model that makes one in every turn.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.speed.workloads import Row


class Reader:
    """Answers each turn with the row's next observation, whatever the turn says, and ends after the last."""

    def reset(self, observations: list[str]) -> None:
        self.observations = list(observations)

    def step(self, text: str) -> tuple[str, float, bool]:
        if not self.observations:
            return "", 0.0, True
        return self.observations.pop(0), 0.0, False


def between_turns(observation: str, tokenizer: Any) -> list[int]:
    """The ids that the chat template puts after one assistant turn's end token, and before the next turn."""
    marker = "THE TURN"
    turns = [("user", "?"), ("assistant", marker), ("user", observation)]
    messages = [{"role": role, "content": content} for role, content in turns]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text.partition(marker + tokenizer.eos_token)[2], add_special_tokens=False)


def make_rollout_func(rows: Sequence[Row]) -> Callable[[list[Any], Any], dict[str, Any]]:
    """Each turn is one call of the sampler that TRL is set up with, for all episodes, as in its own tool loop."""
    observations_of = {row["prompt"][-1]["content"]: row["observations"] for row in rows}

    def rollout_func(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        tokenizer = trainer.processing_class
        prompt_ids = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
        streams: list[list[int]] = [[] for _ in prompts]
        masks: list[list[int]] = [[] for _ in prompts]
        by_turn = zip(*(observations_of[prompt[-1]["content"]] for prompt in prompts), strict=True)
        for observations in [*by_turn, None]:
            contexts = [prompt + stream for prompt, stream in zip(prompt_ids, streams, strict=True)]
            turns, _, _ = trainer._generate_single_turn(contexts, None, {}, 1)
            for index, turn in enumerate(turns):
                added = []
                if observations:
                    end = [] if turn[-1] == tokenizer.eos_token_id else [tokenizer.eos_token_id]
                    added = end + between_turns(observations[index], tokenizer)
                streams[index] += [*turn, *added]
                masks[index] += [1] * len(turn) + [0] * len(added)
        return {"prompt_ids": prompt_ids, "completion_ids": streams, "logprobs": None, "env_mask": masks}

    return rollout_func
