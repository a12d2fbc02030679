"""A sequence classifier as a reward."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification

from rewards.function_lookup import ACCEPTED_FORMS
from rewards.inputs import TRAINED_PROMPT_FORMAT, EpisodeInput, RewardInput
from rewards.message_text import Messages, without_tool_roles
from rewards.runners.results import Failure, RewardResults
from sharding import PreparedModel, Sharder, UserError, load_config, load_tokenizer
from sharding.token_budget import batch_by_budget

log = logging.getLogger("policy_zoo")

_UNLIMITED_LENGTH = 1 << 30
_PROBE_CALL = {"type": "function", "function": {"name": "probed_tool", "arguments": {"x": "probed_argument"}}}
_TOOL_PROBE: Messages = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]},
    {"role": "tool", "name": "probed_tool", "content": "probed_result"},
    {"role": "assistant", "content": "b"},
]


class ClassifierReward:
    """A reward that is a sequence classifier. Making one reads and checks its config; `load` reads its weights.

    Args:
        source: The model, or its Hub id or folder.
        label: The label whose probability is the score, or None for the positive one. A model with one output
            ignores it.
        token_budget: The most tokens, padding included, in one micro-batch.

    Attributes:
        name: The reward's name in metrics, which is the last component of the model's id or folder.
    """

    def __init__(self, source: Any, label: str | None, token_budget: int) -> None:
        is_in_home = isinstance(source, str) and source.startswith("~")
        self._source = str(Path(source).expanduser()) if is_in_home else source
        try:
            self._config = load_config(self._source, "--reward_funcs")
        except UserError as error:
            raise UserError(f"{error} {ACCEPTED_FORMS}") from error
        id_or_folder = source if isinstance(source, str) else source.name_or_path
        self.name = Path(id_or_folder).name or "reward_model"
        _require_classifier(source, self._config, self.name)
        self._label_index = _choose_label(self._config, label, self.name)

        self._tokenizer = load_tokenizer(None, self._source)
        self._tokenizer.truncation_side = "left"  # keep the completion, which is what is judged
        text_config = self._config.get_text_config()
        max_positions = getattr(text_config, "max_position_embeddings", None) or _UNLIMITED_LENGTH
        self._context_length = min(self._tokenizer.model_max_length, max_positions)
        self._pad_id = getattr(text_config, "pad_token_id", None)
        # The model finds a sequence's last token by the padding after it. With no pad token, each one runs alone.
        self._token_budget = 0 if self._pad_id is None else token_budget
        self._model: PreparedModel | None = None

        if self._label_index is None:
            meaning = "its output"
        else:
            meaning = f"the probability of {self._config.id2label[self._label_index]}"
        log.info("The reward %s is a model, and its score %s.", self.name, meaning)

    @property
    def config(self) -> Any:
        """The model's Hugging Face config."""
        return self._config

    @property
    def is_loaded(self) -> bool:
        """Whether `load` has been called, so that `score` can be."""
        return self._model is not None

    def load(self, sharder: Sharder) -> None:
        """Load the weights, laid out as `sharder` lays out every frozen model."""
        self._model = sharder.frozen(self._source, AutoModelForSequenceClassification)

    def score(self, batch: Sequence[RewardInput]) -> RewardResults:
        """Score this rank's `batch`. Every rank must call it at the same point, because the model may be sharded."""
        sequences = [ids for row in batch for ids in self._tokenize_row(row)]
        locations = [row.where for row in batch for _ in row.texts]
        scores = self._score_sequences(sequences)

        results = RewardResults(scores=scores, extras=[{} for _ in scores])
        for index, (sequence, where, score) in enumerate(zip(sequences, locations, scores, strict=True)):
            is_truncated = len(sequence) >= self._context_length
            results.metrics.append((f"rewards/{self.name}/truncated_ratio", is_truncated, 1))
            if score is None:
                results.failures[index] = Failure(where, "It gave NaN or inf.")
        return results

    def tokenize(self, prompt: str | list[dict[str, Any]], completion: str) -> list[int]:
        """The token ids that the model reads for a `prompt` and its `completion`, cut to its context length."""
        has_template = bool(self._tokenizer.chat_template)
        trained_format = getattr(self._config, TRAINED_PROMPT_FORMAT, None)
        if isinstance(prompt, str) and trained_format and (trained_format == "plain" or not has_template):
            has_bos = bool(self._tokenizer.bos_token) and prompt.startswith(self._tokenizer.bos_token)
            ids = self._tokenizer.encode(prompt + completion, add_special_tokens=not has_bos)
            return [*ids, self._tokenizer.eos_token_id][-self._context_length :]
        if has_template:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            text = self._apply_chat_template([*messages, {"role": "assistant", "content": completion}])
        elif isinstance(prompt, str):
            text = prompt + completion
        else:
            contents = [message["content"] for message in prompt]
            text = "\n".join([*contents, completion])
        return self._encode(text)

    def _tokenize_row(self, row: RewardInput) -> list[list[int]]:
        if row.episodes:
            return [self._tokenize_episode(episode) for episode in row.episodes]
        return [self.tokenize(row.prompt, text) for text in row.texts]

    def _tokenize_episode(self, episode: EpisodeInput) -> list[int]:
        messages = [*episode.prompt, *episode.messages]
        plain_messages = without_tool_roles(messages)
        if not self._tokenizer.chat_template:
            return self._encode("\n".join(message["content"] for message in plain_messages))
        if self._template_shows_tools:
            with suppress(UserError):  # what the policy wrote must not stop the run, such as two calls in one turn
                return self._encode(self._apply_chat_template(messages))
        return self._encode(self._apply_chat_template(plain_messages))

    @cached_property
    def _template_shows_tools(self) -> bool:
        """Whether the chat template writes tool calls and their results. Many refuse them, or leave them out."""
        try:
            text = self._tokenizer.apply_chat_template(_TOOL_PROBE, tokenize=False)
        except (TemplateError, TypeError):
            return False
        return "probed_argument" in text and "probed_result" in text

    def _encode(self, text: str) -> list[int]:
        has_template = bool(self._tokenizer.chat_template)
        return self._tokenizer.encode(
            text, add_special_tokens=not has_template, truncation=True, max_length=self._context_length
        )

    def _apply_chat_template(self, messages: Messages) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False)
        except TemplateError as error:
            raise UserError(f"The chat template of {self.name} refuses a prompt: {error}. Fix the rows.") from error

    def _score_sequences(self, sequences: list[list[int]]) -> list[float | None]:
        """A score for each sequence. They run longest first, so that a micro-batch needs little padding."""
        model = self._model
        assert model is not None

        def padded_tokens(indices: list[int]) -> int:
            return len(indices) * len(sequences[indices[0]])

        longest_first = sorted(range(len(sequences)), key=lambda index: -len(sequences[index]))
        microbatches = batch_by_budget(longest_first, padded_tokens, self._token_budget)

        def forward_all(classifier: Any) -> list[float | None]:
            scores = []
            for indices in microbatches:
                if model.ranks.signals.received:
                    break
                scores += self._forward(classifier, [sequences[index] for index in indices], model.device)
            return scores

        sorted_scores = model.run_apart(forward_all)
        model.ranks.signals.check()
        score_by_index = dict(zip(longest_first, sorted_scores, strict=True))
        return [score_by_index[index] for index in range(len(sequences))]

    def _forward(self, classifier: Any, sequences: list[list[int]], device: torch.device) -> list[float | None]:
        """The scores of one micro-batch, with None for one that is not finite."""
        rows = [torch.tensor(ids, device=device) for ids in sequences]
        attention_mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)  # [sequences, tokens]
        input_ids = pad_sequence(rows, batch_first=True, padding_value=self._pad_id or 0)  # [sequences, tokens]
        logits = classifier(input_ids=input_ids, attention_mask=attention_mask).logits.float()  # [sequences, labels]
        if self._label_index is None:
            scores = logits[:, 0]
        elif self._config.problem_type == "multi_label_classification":
            scores = logits[:, self._label_index].sigmoid()
        else:
            scores = logits.softmax(-1)[:, self._label_index]
        values = scores.tolist()
        finite = scores.isfinite().tolist()
        return [value if is_finite else None for value, is_finite in zip(values, finite, strict=True)]


def _require_classifier(source: Any, config: Any, name: str) -> None:
    """Refuse any other kind of model, which transformers would load with a random classification head."""
    classes = config.architectures if isinstance(source, str) else [type(source).__name__]
    if classes and not any(class_name.endswith("ForSequenceClassification") for class_name in classes):
        raise UserError(f"The reward {name} is a {classes[0]}. Give a model for sequence classification.")


def _choose_label(config: Any, requested: str | None, name: str) -> int | None:
    """The index of the label whose probability is the score, or None for a model with one output."""
    if len(config.id2label) == 1:
        return None
    index_of = {str(label).lower(): index for index, label in config.id2label.items()}
    if requested is not None:
        candidates = [requested.lower()]
    elif index_of.keys() == {"label_0", "label_1"}:  # what transformers calls two labels that were given no names
        return 1
    else:
        candidates = ["pos", "positive"]
    for label in candidates:
        if label in index_of:
            return index_of[label]
    labels = ", ".join(map(str, config.id2label.values()))
    raise UserError(f"The reward model {name} has the labels {labels}. Name the good one with --reward_model_label.")
