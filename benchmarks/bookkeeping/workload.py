"""A step's made-up prompts, samples and rewards, and stand-ins for the sampler and the model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from string import ascii_lowercase
from typing import Any, ClassVar

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks.bookkeeping.transport import Stopwatch
from rollout import Completion, Request, Rollout, Sampling

VOCABULARY = 150_000
WORDS = ["".join(letters) for letters in islice(product(ascii_lowercase, repeat=4), VOCABULARY)]
CHARACTERS_PER_TOKEN = 5  # a word and a space


@dataclass(frozen=True)
class Workload:
    """The size of a step. `tokens` is a sample's mean length."""

    ranks: int
    prompts: int
    samples: int
    tokens: int
    prompt_tokens: int

    def length(self, row: int) -> int:
        """The first half of the rows is long and the second short, so the middle ranks train on none of their own."""
        return round(self.tokens * (1 + math.sin(2 * math.pi * (row + 0.5) / self.prompts) / 2))

    def rows_of(self, rank: int) -> range:
        """The rows that `rank` samples."""
        count = self.prompts // self.ranks
        return range(rank * count, (rank + 1) * count)

    def ids(self, row: int, index: int) -> np.ndarray:
        start = row * self.samples + index
        return self._stream[start : start + self.length(row)]

    def text(self, row: int, index: int) -> str:
        start = (row * self.samples + index) * CHARACTERS_PER_TOKEN
        return self._text[start : start + self.length(row) * CHARACTERS_PER_TOKEN - 1]

    def sample(self, row: int, index: int) -> Completion:
        """A sample as it is in the rank that has drawn and decoded it."""
        ids: Any = self.ids(row, index)
        completion = Completion(ids, [True], finished=False, text=self.text(row, index), sampling_logps=logps_of(ids))
        completion.mask = np.ones(len(ids), bool)  # type: ignore[assignment]
        completion.compact()
        return completion

    def dataset(self) -> list[dict[str, str]]:
        ids = np.random.default_rng(1).integers(1, VOCABULARY, (self.prompts, self.prompt_tokens))
        return [{"prompt": " ".join(WORDS[token] for token in prompt)} for prompt in ids]

    def model(self) -> LlamaForCausalLM:
        """It is loaded and checked as any model is, but a step never runs it."""
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        context = self.prompt_tokens + 2 * self.tokens
        config = LlamaConfig(
            vocab_size=VOCABULARY, max_position_embeddings=context, eos_token_id=0, tie_word_embeddings=True, **sizes
        )
        return LlamaForCausalLM(config)

    @cached_property
    def _stream(self) -> np.ndarray:
        """Each sample is another slice of it."""
        return np.random.default_rng(0).integers(1, VOCABULARY, self.prompts * self.samples + 2 * self.tokens)

    @cached_property
    def _text(self) -> str:
        return " ".join(WORDS[token] for token in self._stream)


def make_tokenizer() -> PreTrainedTokenizerFast:
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token=WORDS[0]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=WORDS[0])


def logps_of(ids: Any) -> Any:
    """The log-probs that both the sampler and the models give to `ids`, an array or a tensor."""
    return -(ids % 16) / 8


def first_letters(completions: list[str], **_: Any) -> list[float]:
    """A reward that takes no time, and differs within a group."""
    return [sum(text[:9].encode()) % 7 / 7 for text in completions]


def score_without_model(head: Any, lm: Any, run_model: Any, indices: Any, targets: torch.Tensor, score: Any) -> Any:
    """In place of `ChunkedHead.score`, which is called once the model's inputs have been built."""
    logps = logps_of(targets) + 0 * lm.model.norm.weight[0]  # so that there is a backward pass
    return torch.stack([logps, -logps, logps], dim=1), None


class MadeUpRollout(Rollout):
    """It hands over this rank's groups one by one, as lists, like a real engine."""

    workload: ClassVar[Workload]
    stopwatch: ClassVar[Stopwatch]

    def sync(self) -> None:
        pass

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        groups: list[list[Completion]] = []
        self.generate_groups(requests, sampling, lambda index, group: groups.append(group))
        return groups

    def generate_groups(self, requests: Sequence[Request], sampling: Sampling, on_group: Any) -> None:
        rows = self.workload.rows_of(self.setup.sharder.ranks.rank)
        for number, (row, request) in enumerate(zip(rows, requests, strict=True)):
            with self.stopwatch.stopped():
                drawn = [self.workload.ids(row, index) for index in range(len(request.seeds))]
                group = [Completion(ids.tolist(), [], False, sampling_logps=logps_of(ids).tolist()) for ids in drawn]
            on_group(number, group)
