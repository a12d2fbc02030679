"""Loading a run's training rows and its held-out rows."""

from __future__ import annotations

import logging
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from algos.base.algorithm import Algorithm
from algos.data.dataset_stats import DatasetStats
from algos.data.options import DataOptions
from algos.data.preprocessing import DatasetPreprocessor
from algos.data.sources import DatasetReader, NoSuchSplit, RawRows
from algos.data.tokenized_dataset import TokenizedDataset
from rewards import Scorer
from rollout import ColumnLayout, Encoder, Format1Encoder
from sharding import UserError

log = logging.getLogger("policy_zoo")


@dataclass(frozen=True, kw_only=True)
class DatasetSplits:
    """A run's tokenized rows.

    Attributes:
        train: The rows to train on.
        held_out: The rows to evaluate on. There may be none.
        stats: Those of the training data, and then of the evaluation data if it has a source of its own.
        encoder: What tokenized them.
        context_length: The most tokens that the model takes.
        longest: The most tokens that a sequence of this run can have.
        answers_per_row: The completions that the first row comes with: 2 for a pair, and 0 for a prompt alone.
    """

    train: TokenizedDataset
    held_out: TokenizedDataset
    stats: list[DatasetStats]
    encoder: Encoder
    context_length: int
    longest: int
    answers_per_row: int

    @property
    def longest_prompt(self) -> int:
        """The most tokens in a prompt."""
        return max(max(stats.prompt_lengths) for stats in self.stats)

    @property
    def fingerprint(self) -> str:
        """A hash of the training data's tokens and columns, in order."""
        return self.stats[0].fingerprint


def load_splits(
    algorithm: Algorithm,
    options: DataOptions,
    encoder: Encoder,
    scorer: Scorer,
    model_config: Any,
    *,
    needs_eval_split: bool,
    seed: int,
) -> DatasetSplits:
    """Read, tokenize and check all rows.

    Args:
        algorithm: Its `encode` makes a group of each row.
        options: The data flags.
        encoder: The chat template and the tokenizer.
        scorer: It says which columns the rewards need.
        model_config: It gives the context length and the vocabulary's size.
        needs_eval_split: Read `--eval_dataset`, or else the data set's test split.
        seed: It chooses the rows that `--eval_fraction` holds out.
    """
    text_config = model_config.get_text_config()
    context_length = context_length_of(model_config)
    known_columns = _known_columns(algorithm, options)

    # Both sources are opened first, so that a missing one shows before any time is spent on tokenizing.
    train_rows = _open_train_split(options, known_columns)
    eval_rows = _open_eval_split(options, known_columns) if needs_eval_split else None

    preprocessor = DatasetPreprocessor(algorithm, options, encoder, scorer, context_length)
    train, train_stats = preprocessor.run(train_rows, "training")
    all_stats = [train_stats]
    held_out = TokenizedDataset([])
    if options.eval_fraction:
        train, held_out = _hold_out(train, train_stats.prompt_hashes, options.eval_fraction, seed)
    elif eval_rows is not None:
        held_out, eval_stats = preprocessor.run(eval_rows, "evaluation")
        all_stats.append(eval_stats)

    highest_token = max(stats.highest_token for stats in all_stats)
    if highest_token >= text_config.vocab_size:
        raise UserError(f"The model has no token {highest_token}, which the tokenizer gave. Use the model's tokenizer.")
    log.info("%d rows to train on, %d to evaluate on.", len(train), len(held_out))

    lengths = [length + algorithm.max_completion_length for stats in all_stats for length in stats.lengths]
    too_long = sum(length > context_length for length in lengths)
    if too_long:
        log.warning(
            "For %d prompts, the context of %d ends samples before --max_completion_length.", too_long, context_length
        )
    return DatasetSplits(
        train=train,
        held_out=held_out,
        stats=all_stats,
        encoder=encoder,
        context_length=context_length,
        longest=min(max(lengths), context_length),
        answers_per_row=len(train[0].completions),
    )


def context_length_of(model_config: Any) -> int:
    """The most tokens that the model takes, or `sys.maxsize` if its config states no limit."""
    declared = getattr(model_config.get_text_config(), "max_position_embeddings", None) or 0
    return declared if declared > 0 else sys.maxsize


def format_1_fingerprint(
    algorithm: Algorithm, options: DataOptions, encoder: Format1Encoder, scorer: Scorer, model_config: Any
) -> str:
    """Read the training rows again, and give the fingerprint that a checkpoint of format 1 has for them."""
    preprocessor = DatasetPreprocessor(algorithm, options, encoder, scorer, context_length_of(model_config))
    return preprocessor.format_1_fingerprint(_open_train_split(options, _known_columns(algorithm, options)))


def _known_columns(algorithm: Algorithm, options: DataOptions) -> frozenset[str]:
    """The names by which a table's header is recognized: the usual ones, and those that a `*_column` flag gives."""
    values = [
        getattr(owner, item.name)
        for owner in (algorithm, options)
        for item in fields(owner)
        if item.name.endswith("_column")
    ]
    names = {name.lower() for name in values if name}
    return ColumnLayout.KNOWN_NAMES | names | {name.partition(".")[0] for name in names}


def _open_train_split(options: DataOptions, known_columns: frozenset[str]) -> RawRows:
    split = options.dataset_train_split
    reader = DatasetReader(
        split, options.dataset_config, options.dataset_encoding, known_columns, unsplit_ok=split == "train"
    )
    return reader.read(options.dataset_name)


def _open_eval_split(options: DataOptions, known_columns: frozenset[str]) -> RawRows:
    split = options.dataset_test_split
    has_own_source = options.eval_dataset is not None
    reader = DatasetReader(
        split, options.dataset_config, options.dataset_encoding, known_columns, unsplit_ok=has_own_source
    )
    try:
        return reader.read(options.eval_dataset if has_own_source else options.dataset_name)
    except NoSuchSplit as error:
        raise UserError(
            f"Evaluation was asked for, but the data set has no {split!r} split. "
            "Give --eval_dataset, --eval_fraction or --dataset_test_split."
        ) from error


def _hold_out(
    rows: TokenizedDataset, prompt_hashes: Sequence[int], fraction: float, seed: int
) -> tuple[TokenizedDataset, TokenizedDataset]:
    """The training and the held-out rows. A prompt that is in several rows is never on both sides."""
    prompts = list(dict.fromkeys(prompt_hashes))
    count = max(1, round(fraction * len(prompts)))
    if count >= len(prompts):
        raise UserError(f"--eval_fraction {fraction} of {len(prompts)} prompts leaves none to train on. Lower it.")
    held = set(random.Random(f"held out {seed}").sample(prompts, count))
    train = rows.select(index for index, prompt in enumerate(prompt_hashes) if prompt not in held)
    held_out = rows.select(index for index, prompt in enumerate(prompt_hashes) if prompt in held)
    return train, held_out
