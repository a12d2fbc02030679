"""TRL's side of the SFT workloads, and the proof that it has trained on the same tokens."""

from __future__ import annotations

import math
from typing import Any

from benchmarks.speed.workloads import Job, Peer, Row


def make_sft_trainer(job: Job, peer: Peer, settings: dict[str, Any], **options: Any) -> Any:
    """An SFTTrainer with these `settings`, whose data set is one step's rows. `options` go to its constructor.

    Packing reorders a whole data set. With one step to an epoch, each step still has exactly the job's rows.
    """
    import torch
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    class ShortWarmUp(SFTTrainer):
        is_warm = False

        def training_step(self, *args: Any, **kwargs: Any) -> Any:
            if self.is_warm and self.state.global_step == 0:
                return torch.zeros((), device=self.args.device)
            self.is_warm = True
            return super().training_step(*args, **kwargs)

    tokenizer = AutoTokenizer.from_pretrained(job.model)
    rows = Dataset.from_list([_tokenized(row, tokenizer) for row in job.rows[: job.prompts]])
    is_padded = peer.microbatch > 1 and not peer.padding_free
    choices = {
        "completion_only_loss": True,
        "packing": peer.pack_length is not None,
        "max_length": peer.pack_length,
        "padding_free": peer.padding_free,
        "train_sampling_strategy": "group_by_length" if is_padded else "sequential",  # for the least padding
    }
    return ShortWarmUp(job.model, args=SFTConfig(**settings | choices), train_dataset=rows, **options)


def _tokenized(row: Row, tokenizer: Any) -> Row:
    """Given as messages, TRL would also train on what a template writes after the end token, such as a line break."""
    prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
    answer = [*tokenizer.encode(row["completion"][0]["content"], add_special_tokens=False), tokenizer.eos_token_id]
    return {"input_ids": prompt + answer, "completion_mask": [0] * len(prompt) + [1] * len(answer)}


def difference_in_work(job: Job, ours: list[Row], theirs: list[Row]) -> str | None:
    """How the first timed step differs between the trainers, if it does. The warm-up has left the weights alone."""
    tokens = [round(steps[1]["num_tokens"] - steps[0]["num_tokens"]) for steps in (ours, theirs)]
    losses = [steps[1]["loss"] for steps in (ours, theirs)]
    tolerance = 1e-3 if job.device == "cpu" else 2e-2
    if tokens[0] == tokens[1] and math.isclose(*losses, rel_tol=tolerance):
        return None
    return f"policy-zoo had {tokens[0]} tokens and a loss of {losses[0]:.5g}, and TRL {tokens[1]} and {losses[1]:.5g}."
