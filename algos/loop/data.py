"""The run's rows: read, tokenized and checked before any weights are loaded, and then drawn in order."""

from __future__ import annotations

import logging
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from algos.base.algorithm import Algorithm
from algos.config.settings import Settings
from algos.loop.intake import Intake
from rewards import Scorer
from rollout import Group
from rollout.data.encoder import Encoder
from rollout.data.files import NoSuchSplit, Reader, Records
from rollout.data.rows import KNOWN_COLUMNS
from rollout.data.store import Store
from sharding import UserError

log = logging.getLogger("policy_zoo")


@dataclass
class Data:
    train: Store
    held_out: Store
    intakes: list[Intake]  # of the training data, and of the evaluation data if it is apart
    encoder: Encoder
    context: int  # the most tokens that the model takes
    longest: int  # the most that a sequence of this run can have

    @property
    def longest_prompt(self) -> int:
        return max(length for intake in self.intakes for length in intake.prompt_lengths)

    @property
    def fingerprint(self) -> str:
        """Of the training data's tokens and columns, in order."""
        return self.intakes[0].digest.hexdigest()


def load_data(algorithm: Algorithm, settings: Settings, encoder: Encoder, scorer: Scorer, config: Any) -> Data:
    declared = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    context = declared if declared > 0 else sys.maxsize
    intakes: list[Intake] = []
    flags = (
        getattr(part, f.name) for part in (algorithm, settings) for f in fields(part) if f.name.endswith("_column")
    )
    known = KNOWN_COLUMNS | {name.lower() for name in flags if name}

    def read(source: Any, split: str, unsplit_ok: bool) -> Records:
        return Reader(split, settings.dataset_config, settings.dataset_encoding, known, unsplit_ok).read(source)

    def prepare(records: Records, what: str) -> Store:
        intakes.append(Intake(algorithm, settings, encoder, scorer, context, what))
        return intakes[-1].take(records)

    held_out, eval_records = Store([]), None
    asked = settings.eval_strategy != "auto" or settings.eval_steps is not None or settings.eval_dataset is not None
    records = read(settings.dataset_name, settings.dataset_train_split, settings.dataset_train_split == "train")
    if asked and settings.eval_strategy != "no" and not settings.eval_fraction:
        apart = settings.eval_dataset is not None
        try:
            source = settings.eval_dataset if apart else settings.dataset_name
            eval_records = read(source, settings.dataset_test_split, unsplit_ok=apart)
        except NoSuchSplit as error:
            raise UserError(
                f"Evaluation was asked for, but the data set has no {settings.dataset_test_split!r} split. "
                "Give --eval_dataset, --eval_fraction or --dataset_test_split."
            ) from error
    train = prepare(records, "training")
    if settings.eval_fraction:
        train, held_out = _hold_out(train, intakes[0].prompt_keys, settings.eval_fraction, settings.seed)
    elif eval_records is not None:
        held_out = prepare(eval_records, "evaluation")

    if (highest := max(intake.highest_token for intake in intakes)) >= config.get_text_config().vocab_size:
        raise UserError(f"The model has no token {highest}, which the tokenizer gave. Use the model's tokenizer.")
    log.info("%d rows to train on, %d to evaluate on.", len(train), len(held_out))
    log.info("The first prompt, as the model sees it: %r", encoder.tokenizer.decode(train[0].prompt_ids))
    lengths = [length + algorithm.max_completion_length for intake in intakes for length in intake.lengths]
    if cramped := sum(length > context for length in lengths):
        log.warning("For %d prompts, the context of %d ends samples before --max_completion_length.", cramped, context)
    return Data(train, held_out, intakes, encoder, context, min(max(lengths), context))


def _hold_out(groups: Store, keys: Sequence[int], fraction: float, seed: int) -> tuple[Store, Store]:
    """Whole prompts are held out, so that a prompt in several rows is never on both sides."""
    prompts = list(dict.fromkeys(keys))
    count = max(1, round(fraction * len(prompts)))
    if count >= len(prompts):
        raise UserError(f"--eval_fraction {fraction} of {len(prompts)} prompts leaves none to train on. Lower it.")
    held = set(random.Random(f"held out {seed}").sample(prompts, count))
    train, held_out = (
        groups.select(i for i, key in enumerate(keys) if (key in held) == side) for side in (False, True)
    )
    return train, held_out


class RowStream:
    """The rows, epoch after epoch. Its whole state is `position`."""

    def __init__(self, rows: Store, seed: int, shuffle: bool) -> None:
        self.rows = rows
        self.seed = seed
        self.shuffle = shuffle
        self.position = 0
        self._epoch = -1
        self._order: Sequence[int] = range(len(rows))

    def take(self, count: int) -> list[Group]:
        return [self._next() for _ in range(count)]

    def peek(self, count: int) -> list[Group]:
        """What `take` will give next."""
        rows = self.take(count)
        self.position -= count
        return rows

    def _next(self) -> Group:
        epoch, index = divmod(self.position, len(self.rows))
        if self.shuffle and epoch != self._epoch:
            self._epoch = epoch
            self._order = random.Random(f"epoch {self.seed} {epoch}").sample(range(len(self.rows)), len(self.rows))
        group = self.rows[self._order[index]]
        group.position = self.position
        self.position += 1
        return group
