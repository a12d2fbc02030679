"""Loading a run's training rows and its held-out rows."""

from __future__ import annotations

import hashlib
import logging
import sys
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import accumulate, chain
from operator import sub
from typing import Any

from algos.base.algorithm import Algorithm
from algos.data.dataset_stats import DatasetStats
from algos.data.held_out import hold_out
from algos.data.mixture import MixedRows, Mixture
from algos.data.named_sets import NamedSets
from algos.data.options import DataOptions
from algos.data.preprocessing import DatasetPreprocessor
from algos.data.sources import DatasetReader, NoSuchSplit, RawRows
from algos.data.tokenized_dataset import TokenizedDataset, joined
from rewards import Scorer
from rollout import FIRST_OBSERVATION_TOKENS, ColumnLayout, Encoder, Environments, Format1Encoder
from sharding import UserError

log = logging.getLogger("policy_zoo")


@dataclass(frozen=True, kw_only=True)
class DatasetSplits:
    """A run's tokenized rows.

    Attributes:
        train: The rows to train on.
        held_out: The rows to evaluate on. There may be none.
        set_sizes: If those rows are of named sets, one after the other, the number of rows in each.
        stats: Those of each source of training data, and then of the evaluation data if it has a source of its own.
        encoder: What tokenized them.
        context_length: The most tokens that the model takes.
        longest: The most tokens that a sequence of this run can have.
        longest_prompt: The most tokens in a prompt, with room for any first observation of an environment.
        answers_per_row: The completions that the first row comes with: 2 for a pair, and 0 for a prompt alone.
        fingerprint: A hash of the training data's tokens and columns, in order.
        source_reports: For a mixture, a sentence for each source about the rows that it gives.
    """

    train: TokenizedDataset
    held_out: TokenizedDataset
    set_sizes: dict[str, int]
    stats: list[DatasetStats]
    encoder: Encoder
    context_length: int
    longest: int
    longest_prompt: int
    answers_per_row: int
    fingerprint: str
    source_reports: list[str]


def load_splits(
    algorithm: Algorithm,
    options: DataOptions,
    encoder: Encoder,
    scorer: Scorer,
    model_config: Any,
    *,
    needs_eval_split: bool,
    seed: int,
    environments: Environments | None = None,
) -> DatasetSplits:
    """Read, tokenize and check all rows.

    Args:
        algorithm: Its `encode` makes a group, or several, of each row.
        options: The data flags.
        encoder: The chat template and the tokenizer.
        scorer: It says which columns the rewards need.
        model_config: It gives the context length and the vocabulary's size.
        needs_eval_split: Read `--eval_dataset`, or else the data set's test split.
        seed: It chooses the rows that are held out, and those that a mixture's `weight` takes.
        environments: Those of a run with multi-turn episodes.
    """
    text_config = model_config.get_text_config()
    context_length = context_length_of(model_config)
    known_columns = _known_columns(algorithm, options)

    # All sources are opened first, so that a missing one shows before any time is spent on tokenizing.
    has_only_named_sets = not algorithm.trains and isinstance(options.eval_dataset, NamedSets)
    source = None if has_only_named_sets else _open_training_data(options, known_columns)
    needs_eval_split = needs_eval_split and not options.test_split_size
    test_splits = {}
    if needs_eval_split and isinstance(source, Mixture) and options.eval_dataset is None:
        test_splits = source.open_test_splits()
    eval_sources = _open_held_out_data(options, known_columns) if needs_eval_split and not test_splits else {}

    preprocessor = DatasetPreprocessor(algorithm, options, encoder, scorer, context_length, environments)
    set_sizes: dict[str, int] = {}
    if source is None:
        mixed, set_sizes = _tokenize_held_out(eval_sources, preprocessor)
    elif isinstance(source, Mixture):
        mixed = source.load(preprocessor, seed)
    else:
        rows, train_stats = preprocessor.run(source, preprocessor.purpose)
        mixed = MixedRows(rows, range(len(rows)), [train_stats])
    # A reward gets None for a column that only other sources have.
    scorer.expect(set().union(*(stats.columns for stats in mixed.stats)), mixed.rows[0].prompt)

    prompt_hashes = array("q", chain.from_iterable(stats.prompt_hashes for stats in mixed.stats))
    train_indices, held_indices = mixed.split or hold_out(mixed.epoch, prompt_hashes, options, seed)
    train = mixed.rows.select(train_indices)
    held_out = mixed.rows.select(held_indices)
    all_stats = list(mixed.stats)
    if eval_sources and source is not None:
        of_all_sets, set_sizes = _tokenize_held_out(eval_sources, preprocessor)
        held_out = of_all_sets.rows
        all_stats += of_all_sets.stats
    if test_splits and isinstance(source, Mixture):
        held_out, test_stats = source.load_test_splits(test_splits, preprocessor)
        scorer.expect(set().union(*(stats.columns for stats in test_stats)), held_out[0].prompt)
        all_stats += test_stats

    highest_token = max(stats.highest_token for stats in all_stats)
    if highest_token >= text_config.vocab_size:
        raise UserError(f"The model has no token {highest_token}, which the tokenizer gave. Use the model's tokenizer.")
    source_reports = []
    if algorithm.trains:
        log.info("%d rows to train on, %d to evaluate on.", len(train), len(held_out))
    if algorithm.trains and isinstance(source, Mixture):
        source_reports = _describe_sources(source, mixed, train_indices, held_indices)
    for report in source_reports:
        log.info("%s", report)
    algorithm.review_data(train, context_length)

    lengths = [length + algorithm.max_completion_length for stats in all_stats for length in stats.lengths]
    too_long = sum(length > context_length for length in lengths)
    if too_long:
        log.warning(
            "For %d prompts, the context of %d ends samples before --max_completion_length.", too_long, context_length
        )
    longest_prompt = max(max(stats.prompt_lengths) for stats in all_stats)
    if environments and environments.options.has_environment:
        longest_prompt = min(options.max_prompt_length or longest_prompt + FIRST_OBSERVATION_TOKENS, context_length - 1)
        lengths.append(longest_prompt + algorithm.max_completion_length)
    return DatasetSplits(
        train=train,
        held_out=held_out,
        set_sizes=set_sizes,
        stats=all_stats,
        encoder=encoder,
        context_length=context_length,
        longest=min(max(max(lengths), _longest_recombined(algorithm, all_stats)), context_length),
        longest_prompt=longest_prompt,
        answers_per_row=len(train[0].completions),
        fingerprint=_fingerprint(options, mixed, train_indices),
        source_reports=source_reports,
    )


def by_set(held_out: TokenizedDataset, set_sizes: Mapping[str, int]) -> dict[str, TokenizedDataset]:
    """The rows of each held-out set, by its name. A single set's name is empty."""
    if not set_sizes:
        return {"": held_out}
    starts = accumulate(set_sizes.values(), initial=0)
    return {
        name: held_out.select(range(start, start + size))
        for (name, size), start in zip(set_sizes.items(), starts, strict=False)
    }


def context_length_of(model_config: Any) -> int:
    """The most tokens that the model takes, or `sys.maxsize` if its config states no limit."""
    declared = getattr(model_config.get_text_config(), "max_position_embeddings", None) or 0
    return declared if declared > 0 else sys.maxsize


def format_1_fingerprint(
    algorithm: Algorithm, options: DataOptions, encoder: Format1Encoder, scorer: Scorer, model_config: Any
) -> str:
    """Read the training rows again, and give the fingerprint that a checkpoint of format 1 has for them."""
    if options.datasets or options.test_split_size:
        return ""  # no such checkpoint is of a run with these flags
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


def _open_training_data(options: DataOptions, known_columns: frozenset[str]) -> Mixture | RawRows:
    if not options.datasets:
        if options.mixture_seed is not None:
            log.warning("--mixture_seed has no effect without --datasets.")
        return _open_train_split(options, known_columns)
    if options.dataset_name is not None:
        log.warning("--dataset_name has no effect beside --datasets. To train on it too, add it to that list.")
    if options.dataset_train_split != "train" or (options.dataset_config and options.eval_dataset is None):
        log.warning("--dataset_train_split and --dataset_config have no effect on --datasets. Use `split` and `name`.")
    return Mixture(options.datasets, options.dataset_encoding, known_columns)


def _open_train_split(options: DataOptions, known_columns: frozenset[str]) -> RawRows:
    split = options.dataset_train_split
    reader = DatasetReader(
        split, options.dataset_config, options.dataset_encoding, known_columns, unsplit_ok=split == "train"
    )
    return reader.read(options.dataset_name)


def _open_held_out_data(options: DataOptions, known_columns: frozenset[str]) -> dict[str, RawRows]:
    """The rows of each held-out set, by its name. A single set's name is empty."""
    if isinstance(options.eval_dataset, NamedSets):
        return {name: _open_named_set(name, options, known_columns) for name in options.eval_dataset}
    return {"": _open_eval_split(options, known_columns)}


def _open_named_set(name: str, options: DataOptions, known_columns: frozenset[str]) -> RawRows:
    given = options.eval_dataset[name]
    entry = given if isinstance(given, dict) and "path" in given else {"path": given}
    source = entry["path"]
    split = entry.get("split") or options.dataset_test_split
    is_training_source = isinstance(source, str) and source == options.dataset_name
    config = entry.get("name") or (options.dataset_config if is_training_source else None)
    reader = DatasetReader(split, config, options.dataset_encoding, known_columns, unsplit_ok=True)
    try:
        return reader.read(source, name)
    except NoSuchSplit as error:
        raise UserError(
            f"The held-out set {name} has no {split!r} split. Name one that it has, as in "
            f'{{"{name}": {{"path": ..., "split": "validation"}}}}.'
        ) from error


def _tokenize_held_out(
    sources: Mapping[str, RawRows], preprocessor: DatasetPreprocessor
) -> tuple[MixedRows, dict[str, int]]:
    """The rows of all sets, one after the other, and the size of each set that has a name."""
    sets = {}
    all_stats = []
    for name, raw_rows in sources.items():
        try:
            sets[name], stats = preprocessor.run(raw_rows, "evaluation", name and f"the held-out set {name}")
            preprocessor.scorer.expect(stats.columns, sets[name][0].prompt)
        except UserError as error:
            if not name:
                raise
            raise UserError(f"In the held-out set {name}: {error}") from error
        all_stats.append(stats)
    sizes = {name: len(rows) for name, rows in sets.items() if name}
    rows = joined(list(sets.values()))
    return MixedRows(rows, range(len(rows)), all_stats), sizes


def _open_eval_split(options: DataOptions, known_columns: frozenset[str]) -> RawRows:
    split = options.dataset_test_split
    has_own_source = options.eval_dataset is not None
    if options.datasets and not has_own_source:
        raise UserError(
            "Evaluation was asked for, but a mixture has no test split. Give --test_split_size or --eval_dataset."
        )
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


def _fingerprint(options: DataOptions, mixed: MixedRows, train_indices: Sequence[int]) -> str:
    if len(mixed.stats) == 1 and not (options.datasets or options.test_split_size):
        return mixed.stats[0].fingerprint  # as released checkpoints have it
    digest = hashlib.sha256("".join(stats.fingerprint for stats in mixed.stats).encode())
    digest.update(array("q", train_indices))
    return digest.hexdigest()


def _describe_sources(mixture: Mixture, mixed: MixedRows, train: Sequence[int], held_out: Sequence[int]) -> list[str]:
    """A sentence for each source, about how many of the `train` and `held_out` indices are its rows."""
    ends = list(accumulate(len(stats.lengths) for stats in mixed.stats))
    trained = Counter(mixed.stats[bisect_right(ends, index)].source for index in train)
    held = Counter(mixed.stats[bisect_right(ends, index)].source for index in held_out)
    return [
        f"From {title}: {trained[title]} rows to train on ({trained[title] / len(train):.1%}), {held[title]} held out."
        for title in mixture.titles
    ]


def _longest_recombined(algorithm: Algorithm, all_stats: list[DatasetStats]) -> int:
    """The most tokens in one row's prompt with another's answer, or 0 if the algorithm never joins them."""
    if not algorithm.recombined_length:
        return 0
    prompt = max(max(stats.prompt_lengths) for stats in all_stats)
    answer = max(max(map(sub, stats.lengths, stats.prompt_lengths)) for stats in all_stats)
    return min(prompt + answer, algorithm.recombined_length)
