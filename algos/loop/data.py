"""The run's rows: read, tokenized and checked before any weights are loaded, and then drawn in order."""

from __future__ import annotations

import logging
import random
import sys
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from algos.base.algorithm import Algorithm
from algos.config.settings import Settings
from rewards import Scorer
from rollout import Group
from rollout.data.encoder import Encoder
from rollout.data.files import NoSuchSplit, Record, read_records
from rollout.data.rows import DropRow, find_prompts
from sharding import UserError

log = logging.getLogger("policy_zoo")


@dataclass(frozen=True)
class Data:
    train: list[Group]
    held_out: list[Group]
    encoder: Encoder
    context: int  # the most tokens that the model takes
    longest: int  # the most that a sequence of this run can have


def load_data(algorithm: Algorithm, settings: Settings, encoder: Encoder, scorer: Scorer, config: Any) -> Data:
    declared = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    context = declared if declared > 0 else sys.maxsize

    def prepare(records: list[Record], what: str) -> list[Group]:
        if not records:
            raise UserError(f"The {what} data has no rows. Check the data set.")
        scorer.expect({name for record in records for name in record.columns})
        return _encode(algorithm, records, settings.prompt_column, encoder, context, what)

    split = settings.dataset_train_split
    records = read_records(settings.dataset_name, split, settings.dataset_config, unsplit_ok=split == "train")
    train = prepare(records, "training")
    held_out: list[Group] = []
    if settings.eval_fraction:
        train, held_out = _hold_out(train, settings.eval_fraction, settings.seed)
    elif (eval_records := _read_eval(settings)) is not None:
        held_out = prepare(eval_records, "evaluation")

    log.info("%d rows to train on, %d to evaluate on.", len(train), len(held_out))
    log.info("The first prompt, as the model sees it: %r", encoder.tokenizer.decode(train[0].prompt_ids))
    if rendered := sum(encoder.is_rendered(group.prompt) for group in train + held_out):
        log.info("%d prompts already hold the chat template's markup and are left as they are.", rendered)
    lengths = [group.length + algorithm.max_completion_length for group in train + held_out]
    if cramped := sum(length > context for length in lengths):
        log.warning("For %d prompts, the context of %d ends samples before --max_completion_length.", cramped, context)
    return Data(train, held_out, encoder, context, min(max(lengths), context))


def _read_eval(settings: Settings) -> list[Record] | None:
    split = settings.dataset_test_split
    if settings.eval_strategy == "no":
        return None
    if settings.eval_dataset is not None:
        return read_records(settings.eval_dataset, split, settings.dataset_config)
    if settings.eval_strategy == "auto" and settings.eval_steps is None:
        return None
    try:
        return read_records(settings.dataset_name, split, settings.dataset_config, unsplit_ok=False)
    except NoSuchSplit as error:
        raise UserError(
            f"Evaluation was asked for, but the data set has no {split!r} split. "
            "Give --eval_dataset, --eval_fraction or --dataset_test_split."
        ) from error


def _encode(
    algorithm: Algorithm, records: list[Record], column: str | None, encoder: Encoder, context: int, what: str
) -> list[Group]:
    groups, dropped = [], defaultdict(list)
    for row in find_prompts(records, column):
        try:
            group = algorithm.encode(row, encoder)
            if not group.prompt_ids or not all(completion.ids for completion in group.completions):
                raise DropRow("the prompt or an answer has no tokens")
            if max(group.length, len(group.prompt_ids) + 1) > context:
                raise DropRow(f"the text is too long for the model's context of {context} tokens")
            groups.append(group)
        except DropRow as reason:
            dropped[str(reason)].append(row.where)
        except TemplateError as error:
            raise UserError(f"{row.where}: the chat template refuses it: {error}. Mend or remove the row.") from error

    reports = [f"{len(rows)} because {reason} (first: {rows[0]})" for reason, rows in dropped.items()]
    if not groups:
        raise UserError(f"No {what} rows are left. Dropped {'; '.join(reports)}. Mend the rows, or raise the limit.")
    for report in reports:
        log.warning("Of %d %s rows, dropped %s.", len(records), what, report)
    if cut := sum(not completion.finished for group in groups for completion in group.completions):
        log.warning("%d answers in the %s rows were cut to fit the length limit.", cut, what)
    return groups


def _hold_out(groups: list[Group], fraction: float, seed: int) -> tuple[list[Group], list[Group]]:
    """Whole prompts are held out, so that a prompt in several rows is never on both sides."""
    prompts = list(dict.fromkeys(tuple(group.prompt_ids) for group in groups))
    count = max(1, round(fraction * len(prompts)))
    if count >= len(prompts):
        raise UserError(f"--eval_fraction {fraction} of {len(prompts)} prompts leaves none to train on. Lower it.")
    held = set(random.Random(f"held out {seed}").sample(prompts, count))
    return [g for g in groups if tuple(g.prompt_ids) not in held], [g for g in groups if tuple(g.prompt_ids) in held]


class RowStream:
    """The rows, epoch after epoch. Its whole state is `position`."""

    def __init__(self, rows: list[Group], seed: int, shuffle: bool) -> None:
        self.rows = rows
        self.seed = seed
        self.shuffle = shuffle
        self.position = 0
        self._epoch = -1
        self._order = rows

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
            self._order = random.Random(f"epoch {self.seed} {epoch}").sample(self.rows, len(self.rows))
        self.position += 1
        return self._order[index].drawn(self.position - 1)
