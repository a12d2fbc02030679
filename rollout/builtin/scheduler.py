"""Continuous batching: which prompts are prefilled, and which rows are decoded, next."""

from __future__ import annotations

import heapq
import math
import random
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rollout.base import Request, Sampling
from rollout.builtin.cache import Seat
from rollout.builtin.decoders import Decoder
from rollout.builtin.tokens import next_tokens
from rollout.groups import Completion, Group
from rollout.logprobs.packed import Packed
from sharding.launch.transfers import download, upload


@dataclass(eq=False)
class _Row:
    """One completion on its way."""

    request: Request
    stream: random.Random | None  # None: greedy
    completion: Completion
    seat: Seat
    seen: Tensor | None = None  # [vocabulary]: the tokens in its text, for the repetition penalty

    @property
    def room(self) -> int:
        return self.request.max_tokens - len(self.completion.ids)


class Scheduler:
    """Serves one call of `generate`. A row that ends gives its slot to the next one that waits.

    Each row draws from its own random stream, so the schedule changes no sample.
    """

    def __init__(self, decoder: Decoder, sampling: Sampling, end_tokens: Collection[int], prefill_tokens: int) -> None:
        self.decode_steps = 0
        self._decoder = decoder
        self._sampling = sampling
        self._end_tokens = end_tokens
        self._prefill_tokens = prefill_tokens
        self._waiting: deque[list[_Row]] = deque()  # by request, before its prefill
        self._ready: deque[_Row] = deque()  # they have their first token, and no slot yet
        self._live: list[_Row] = []
        self._free_slots = list(range(decoder.capacity.rows))  # a heap
        self._free_prompt_slots = list(range(decoder.capacity.prompts))
        self._unfinished: Counter[int] = Counter()  # rows, by their prompt's slot
        self._rows_started = 0
        self._tokens_drawn = 0

    def run(self, requests: Sequence[Request]) -> list[list[Completion]]:
        groups = [[_new_row(request, seed) for seed in request.seeds] for request in requests]
        self._waiting.extend(rows for rows in groups if rows)
        while self._waiting or self._ready or self._live:
            while self._waiting and self._free_prompt_slots and len(self._ready) < len(self._free_slots):
                self._prefill()
            if self._decoder.continuous or not self._live:
                self._admit()
            if self._live:
                self._decode()
        return [[row.completion for row in rows] for rows in groups]

    def _prefill(self) -> None:
        """As many prompts as fit in one pass, even before their rows have room: few large passes are faster."""
        prompts: dict[int, list[int]] = {}
        rows: list[_Row] = []
        owners: list[int] = []  # for each row, which of the prompts is its own
        while self._waiting and self._free_prompt_slots:
            prompt = self._waiting[0][0].request.prompt_ids
            if prompts and Packed.cost([Group(ids) for ids in (*prompts.values(), prompt)]) > self._prefill_tokens:
                break
            slot = self._free_prompt_slots.pop()
            for row in self._waiting.popleft():
                row.seat.prompt_slot = slot
                self._unfinished[slot] += 1
                rows.append(row)
                owners.append(len(prompts))
            prompts[slot] = prompt
        logits = self._decoder.prefill(prompts)
        self._rows_started += len(rows)
        size = self._decoder.capacity.rows
        for start in range(0, len(rows), size):
            self._start(rows[start : start + size], logits[upload(owners[start : start + size], logits.device)])

    def _start(self, rows: list[_Row], logits: Tensor) -> None:
        """Draw the rows' first tokens."""
        if self._sampling.repetition_penalty != 1:
            for row, seen in zip(rows, torch.zeros_like(logits, dtype=torch.bool), strict=True):
                row.seen = seen.index_fill_(0, upload(row.request.prompt_ids, logits.device), True)
        self._ready.extend(self._sample(rows, 1, lambda _: logits))

    def _admit(self) -> None:
        """In order, which keeps a prompt's rows next to each other."""
        while self._ready and self._free_slots:
            row = self._ready.popleft()
            row.seat.slot = heapq.heappop(self._free_slots)
            self._live.append(row)

    def _decode(self) -> None:
        # A row that ends within a stride idles until the host looks, so a stride is short beside a sample.
        mean_length = self._tokens_drawn // self._rows_started
        stride = min(max(1, mean_length // 4), self._decoder.max_stride, *(row.room for row in self._live))
        self._decoder.seat([row.seat for row in self._live])
        last_tokens = upload([row.completion.ids[-1] for row in self._live], self._decoder.device)
        going_on = self._sample(self._live, stride, self._decoder.advance, last_tokens)
        self.decode_steps += stride
        for row in set(self._live).difference(going_on):
            heapq.heappush(self._free_slots, row.seat.slot)
        self._live = going_on

    def _sample(
        self, rows: list[_Row], count: int, logits_after: Callable[..., Tensor], tokens: Tensor | None = None
    ) -> list[_Row]:
        """Draw `count` tokens for each row with one wait for the device, and return the rows that go on."""
        device = self._decoder.device
        draws = [[row.stream.random() if row.stream else 0.0 for row in rows] for _ in range(count)]
        greedy = None if all(row.stream for row in rows) else upload([row.stream is None for row in rows], device)
        seen_rows = [row.seen for row in rows if row.seen is not None]
        seen = torch.stack(seen_rows) if seen_rows else None
        drawn_tokens = []
        drawn_logps = []
        for draw in upload(draws, device, torch.float64):
            tokens, logps = next_tokens(logits_after(tokens), self._sampling, draw, greedy, seen)
            drawn_tokens.append(tokens)
            drawn_logps.append(logps)
            if seen is not None:
                seen.scatter_(1, tokens[:, None], True)
        all_tokens, all_logps = download([torch.stack(drawn_tokens, 1), torch.stack(drawn_logps, 1)])  # [rows, count]

        going_on = []
        for index, (row, ids, values) in enumerate(zip(rows, all_tokens.tolist(), all_logps.tolist(), strict=True)):
            if self._extend(row, ids, values):
                row.seen = None if seen is None else seen[index]
                going_on.append(row)
            else:
                self._release(row)
        return going_on

    def _extend(self, row: _Row, tokens: list[int], logps: list[float]) -> bool:
        """Add the tokens up to the row's end, and say whether it goes on."""
        completion = row.completion
        for token, logp in zip(tokens, logps, strict=True):
            self._tokens_drawn += 1
            completion.ids.append(token)
            completion.mask.append(True)
            completion.sampling_logps.append(logp)
            completion.finished = token in self._end_tokens
            if completion.finished or not math.isfinite(logp):
                return False
        return row.room > 0

    def _release(self, row: _Row) -> None:
        row.seen = None
        self._unfinished[row.seat.prompt_slot] -= 1
        if not self._unfinished[row.seat.prompt_slot]:
            self._free_prompt_slots.append(row.seat.prompt_slot)


def _new_row(request: Request, seed: int | None) -> _Row:
    stream = None if seed is None else random.Random(seed)
    return _Row(request, stream, Completion([]), Seat(prompt_slot=-1, prompt_length=len(request.prompt_ids), slot=-1))
