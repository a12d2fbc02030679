"""One pass over a source's rows: encoding each, and keeping count of what became of them."""

from __future__ import annotations

import hashlib
import json
import logging
import os
from array import array
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice

from jinja2 import TemplateError

from algos.base.algorithm import Algorithm
from algos.config.settings import Settings
from rewards import Scorer
from rollout import DropRow, Encoder, Group
from rollout.data.files import Records
from rollout.data.records import BadRow, Record
from rollout.data.rows import Layout
from rollout.data.store import Store
from sharding import UserError

log = logging.getLogger("policy_zoo")

_SAMPLE = 1000  # rows whose column names decide the layout
_CHUNK = 128
_SHOWN = 10  # bad rows

_Outcome = Group | BadRow | tuple[str, str]  # the last is why a row was dropped, and where it is


class Intake:
    def __init__(
        self, algorithm: Algorithm, settings: Settings, encoder: Encoder, scorer: Scorer, context: int, what: str
    ) -> None:
        self.algorithm, self.settings, self.encoder, self.scorer = algorithm, settings, encoder, scorer
        self.context, self.what = context, what
        self.read = self.highest_token = self._bad = self._cut = self._rendered = 0
        self.digest = hashlib.sha256()
        self.prompt_keys, self.prompt_lengths, self.lengths = array("q"), array("i"), array("i")
        self._columns: set[str] = set()
        self._dropped: Counter[str] = Counter()
        self._first_dropped: dict[str, str] = {}
        self._first_bad: list[BadRow] = []

    def take(self, records: Records) -> Store:
        if not (sample := list(islice(records, _SAMPLE))):
            raise UserError(f"The {self.what} data has no rows. Check the data set.")
        names = dict.fromkeys(name for record in sample if isinstance(record, Record) for name in record.columns)
        self.layout = Layout(None)
        if names:
            self.layout = Layout.find(names, self.settings.prompt_column, self.settings.answer_column)
        store = Store(filter(None, map(self._count, self._outcomes(chain(sample, records)))))

        if self._bad and not (self.settings.skip_bad_rows and store):
            remedy = "Mend or remove them, or drop them with --skip_bad_rows." if store else "Mend the data."
            listed = [*map(str, self._first_bad), *["..."] * (self._bad > _SHOWN)]
            raise UserError(
                "\n  ".join([f"{self._bad} of {self.read} {self.what} rows are bad:", *listed]) + f"\n{remedy}"
            )
        if not store:
            raise UserError(
                f"No {self.what} rows are left. Dropped {'; '.join(self.drops)}. Mend them, or raise the limit."
            )
        self.scorer.expect(self._columns, store[0].prompt)
        if self.layout != Layout("prompt"):
            log.log(logging.INFO if self.layout.prompt else logging.WARNING, "%s", self.layout)
        for report in self.drops:
            log.warning("Of %d %s rows, dropped %s.", self.read, self.what, report)
        if self._cut:
            log.warning("%d answers in the %s rows were cut to fit the length limit.", self._cut, self.what)
        if self._rendered:
            log.info("%d prompts already hold the chat template's markup and are left as they are.", self._rendered)
        return store

    @property
    def drops(self) -> list[str]:
        bad = [f"{self._bad} because they are bad (first: {str(first).rstrip('.')})" for first in self._first_bad[:1]]
        return bad + [f"{n} because {why} (first: {self._first_dropped[why]})" for why, n in self._dropped.items()]

    def _outcomes(self, records: Records) -> Iterator[_Outcome]:
        """In order. Threads help, as the tokenizer lets go of the interpreter."""
        threads = min(4, os.cpu_count() or 1)
        waiting: deque[Future[list[_Outcome]]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            for chunk in iter(lambda: list(islice(records, _CHUNK)), []):
                waiting.append(pool.submit(list, map(self._encode, chunk)))
                if len(waiting) > threads:
                    yield from waiting.popleft().result()
            for future in waiting:
                yield from future.result()

    def _encode(self, record: Record | BadRow) -> _Outcome:
        if isinstance(record, BadRow):
            return record
        try:
            row = self.layout.row(record)
            group = self.algorithm.encode(row, self.encoder.for_row(row))
            if problem := self.scorer.objection(row.columns):
                raise BadRow(row.where, problem)
            if not group.prompt_ids or not all(completion.ids for completion in group.completions):
                raise DropRow("the prompt or an answer has no tokens")
            if len(group.prompt_ids) > (limit := self.settings.max_prompt_length or self.context):
                name = "--max_prompt_length" if self.settings.max_prompt_length else "the model's context of"
                raise DropRow(f"the prompt is longer than {name} {limit}")
            if max(group.length, len(group.prompt_ids) + 1) > self.context:
                raise DropRow(f"the text is too long for the model's context of {self.context} tokens")
        except DropRow as reason:
            return str(reason), record.where
        except BadRow as fault:
            return fault
        except TemplateError as error:
            return BadRow(record.where, f"is refused by the chat template: {str(error).rstrip('.')}.")
        group.where = record.where
        return group

    def _count(self, outcome: _Outcome) -> Group | None:
        self.read += 1
        if isinstance(outcome, BadRow):
            self._bad += 1
            self._first_bad += [outcome] * (self._bad <= _SHOWN)
        elif isinstance(outcome, tuple):
            self._dropped[outcome[0]] += 1
            self._first_dropped.setdefault(*outcome)
        else:
            self._keep(outcome)
            return outcome
        return None

    def _keep(self, group: Group) -> None:
        texts = [group.prompt_ids, *(completion.ids for completion in group.completions)]
        for ids in texts:
            self.digest.update(array("i", [*ids, -1]))
        self.digest.update(json.dumps(group.columns, skipkeys=True, default=lambda x: type(x).__name__).encode())
        self.highest_token = max(self.highest_token, *map(max, texts))
        self.prompt_keys.append(hash(tuple(group.prompt_ids)))  # that of whole numbers is the same in every process
        self.prompt_lengths.append(len(group.prompt_ids))
        self.lengths.append(group.length)
        self._columns.update(group.columns)
        self._cut += sum(not completion.finished for completion in group.completions)
        self._rendered += self.encoder.is_rendered(group.prompt)
