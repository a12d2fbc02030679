"""A sequence classifier as a reward."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification

from rewards.attempts import Attempts, Results
from rewards.names import FORMS
from sharding import Sharder, UserError
from sharding.batching import fill
from sharding.models.loading import load_config, load_tokenizer
from sharding.models.model import Model

log = logging.getLogger("policy_zoo")


def _choose_label(config: Any, asked: str | None, name: str) -> int | None:
    """None for a model with one output."""
    labels = {str(label).lower(): index for index, label in config.id2label.items()}
    if len(config.id2label) == 1:
        return None
    if asked is not None and asked.lower() in labels:
        return labels[asked.lower()]
    if asked is None and (found := labels.keys() & {"positive", "pos"}):
        return labels[min(found)]
    if asked is None and labels.keys() == {"label_0", "label_1"}:
        return 1
    names = ", ".join(map(str, config.id2label.values()))
    raise UserError(f"The reward model {name} has the labels {names}. Name the good one with --reward_model_label.")


class RewardModel:
    """Checked when it is made, and loaded by `attach`."""

    def __init__(self, source: Any, label: str | None, token_budget: int) -> None:
        self.source = str(Path(source).expanduser()) if isinstance(source, str) and source[:1] == "~" else source
        try:
            self.config = load_config(self.source, "--reward_funcs")
        except UserError as error:
            raise UserError(f"{error} {FORMS}") from error
        self.name = Path(source if isinstance(source, str) else source.name_or_path).name or "reward_model"
        kinds = self.config.architectures or [] if isinstance(source, str) else [type(source).__name__]
        if kinds and not any(kind.endswith("ForSequenceClassification") for kind in kinds):  # its head would be random
            raise UserError(f"The reward {self.name} is a {kinds[0]}. Give a model for sequence classification.")
        self.label = _choose_label(self.config, label, self.name)
        self.tokenizer = load_tokenizer(None, self.source)
        self.tokenizer.truncation_side = "left"  # the completion is what is judged
        text = self.config.get_text_config()
        self.limit = min(self.tokenizer.model_max_length, getattr(text, "max_position_embeddings", None) or 1 << 30)
        self.pad = getattr(text, "pad_token_id", None)
        self.token_budget = 0 if self.pad is None else token_budget  # it finds a text's end by its padding
        self.model: Model | None = None
        score = "its output" if self.label is None else f"the probability of {self.config.id2label[self.label]}"
        log.info("The reward %s is a model, and its score %s.", self.name, score)

    def attach(self, sharder: Sharder) -> None:
        self.model = sharder.frozen(self.source, AutoModelForSequenceClassification)

    def score(self, model: Model, batch: Sequence[Attempts]) -> Results:
        """Every rank calls it at once."""
        texts = [self.ids(row.prompt, text) for row in batch for text in row.texts]
        longest_first = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
        batches = fill(longest_first, lambda part: len(part) * len(texts[part[0]]), self.token_budget)
        found = model.run_apart(lambda lm: [self._pass(lm, [texts[i] for i in part], model.device) for part in batches])
        scores = {i: x for part, xs in zip(batches, found, strict=True) for i, x in zip(part, xs, strict=True)}
        results = Results([scores[index] for index in range(len(texts))], [{} for _ in texts])
        results.metrics = [(f"rewards/{self.name}/truncated_ratio", len(ids) >= self.limit, 1) for ids in texts]
        wheres = [row.where for row in batch for _ in row.texts]
        results.failures = [(wheres[index], "It gave NaN or inf.") for index in sorted(scores) if scores[index] is None]
        return results

    def ids(self, prompt: str | list[dict[str, Any]], text: str) -> list[int]:
        template = bool(self.tokenizer.chat_template)
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if template:
            try:
                answer = {"role": "assistant", "content": text}
                whole = self.tokenizer.apply_chat_template([*turns, answer], tokenize=False)
            except TemplateError as error:
                raise UserError(
                    f"The chat template of {self.name} refuses a prompt: {error}. Mend the rows."
                ) from error
        else:
            whole = (
                prompt + text if isinstance(prompt, str) else "\n".join([*(turn["content"] for turn in turns), text])
            )
        return self.tokenizer.encode(whole, add_special_tokens=not template, truncation=True, max_length=self.limit)

    def _pass(self, lm: Any, texts: list[list[int]], device: torch.device) -> list[float | None]:
        rows = [torch.tensor(ids, device=device) for ids in texts]
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        logits = lm(input_ids=pad_sequence(rows, True, self.pad or 0), attention_mask=mask).logits.float()
        if self.label is None:
            scores = logits[:, 0]
        elif self.config.problem_type == "multi_label_classification":
            scores = logits[:, self.label].sigmoid()
        else:
            scores = logits.softmax(-1)[:, self.label]
        return [x if finite else None for x, finite in zip(scores.tolist(), scores.isfinite().tolist(), strict=True)]
