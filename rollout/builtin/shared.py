"""The fast decoder: a prompt's keys and values are held once, and read by all of its rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rollout import attention
from rollout.attention import Reach, Scoring
from rollout.builtin.decoders import Decoder
from rollout.groups import Group
from rollout.logprobs.packed import Packed, join
from sharding.batching import fill


class _Prefill(Packed):
    """Packed prompts, whose keys and values are kept."""

    def __init__(self, prompts: Sequence[Group], device: torch.device) -> None:
        super().__init__(prompts, device)
        self.keys: list[list[Tensor]] = []  # by layer and prompt: [prompt, key heads, dim]
        self.values: list[list[Tensor]] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, reach: Reach, scoring: Scoring) -> Tensor:
        for kept, x in ((self.keys, key), (self.values, value)):
            parts = x.split(self.lengths, dim=2)
            kept.append([rearrange(join([parts[i] for i in p.line]), "1 h t d -> t h d") for p in self.prompts])
        return super().attend(query, key, value, reach, scoring)


def _stack(parts: list[list[list[Tensor]]]) -> list[Tensor]:
    """For each layer [prompts, key heads, longest prompt, dim]. Empties `parts` as it goes, to free their memory."""
    layers = []
    while parts[0]:
        padded = pad_sequence([prompt for part in parts for prompt in part.pop(0)], batch_first=True)
        layers.append(rearrange(padded, "p t h d -> p h t d").contiguous())
    return layers


class SharedPrompt(Decoder):
    """The rows' new tokens go through the model side by side, as one packed row."""

    description = "one cache for each prompt, shared by its samples"
    many_prompts = True

    def __init__(self, lm: Any, prompts: Sequence[list[int]], token_budget: int) -> None:
        self.lm = lm
        self.prompt_lengths = torch.tensor([len(prompt) for prompt in prompts], device=lm.device)
        prefills = [_Prefill(part, lm.device) for part in fill(map(Group, prompts), Packed.cost, token_budget)]
        logits = []
        for prefill in prefills:
            ends = torch.tensor([prompt.stop - 1 for prompt in prefill.prompts], device=lm.device)
            logits.append(prefill.forward(lm, logits_to_keep=ends).logits[0])
        self.first_logits = torch.cat(logits)  # [prompts, vocabulary]
        self.prompt_keys = _stack([prefill.keys for prefill in prefills])
        self.prompt_values = _stack([prefill.values for prefill in prefills])

    def begin(self, owners: list[int], max_tokens: int) -> Tensor:
        self.length = 0  # of the rows' own caches, which for each layer are [rows, key heads, max_tokens, dim]
        self.keys, self.values = (
            [x.new_empty(len(owners), x.shape[1], max_tokens, x.shape[3]) for x in layers]
            for layers in (self.prompt_keys, self.prompt_values)
        )
        self._seat(owners)
        return self.first_logits[self.owners]

    def keep(self, rows: Tensor) -> None:
        for cache in self.keys + self.values:
            cache[: len(rows), :, : self.length] = cache[rows, :, : self.length]
        self._seat(self.owners[rows].tolist())

    def advance(self, tokens: Tensor) -> Tensor:
        self.positions = self.prompt_lengths[self.owners] + self.length  # [rows]
        self.length += 1
        return self._step(tokens)

    def _step(self, tokens: Tensor) -> Tensor:
        self.layer = 0
        return attention.forward(self.lm, self, tokens, self.positions).logits[0]

    def _store(self, cache: Tensor, new: Tensor) -> None:
        cache[:, :, -1:] = new

    def attend(self, query: Tensor, key: Tensor, value: Tensor, reach: Reach, scoring: Scoring) -> Tensor:
        layer, (_, heads, rows, dim) = self.layer, key.shape
        self.layer += 1
        prompt_keys, prompt_values = self.prompt_keys[layer], self.prompt_values[layer]
        keys, values = self.keys[layer][:rows, :, : self.length], self.values[layer][:rows, :, : self.length]
        self._store(keys, key.transpose(0, 2))
        self._store(values, value.transpose(0, 2))

        query = query.transpose(0, 2).reshape(rows, heads, -1, dim)  # [rows, key heads, query heads of each, dim]
        products = torch.cat([self._by_prompt(query, prompt_keys.mT), query @ keys.mT], dim=-1)
        weights = (scoring(products) + self._mask(reach)).softmax(-1).to(values.dtype)
        on_prompt, on_own = weights.split([prompt_keys.shape[2], self.length], dim=-1)
        return (self._by_prompt(on_prompt, prompt_values) + on_own @ values).flatten(1, 2)[None]

    def _seat(self, owners: list[int]) -> None:
        """Give each row a seat at its prompt, so that one product serves all the rows of a prompt."""
        taken: Counter[int] = Counter()
        seats = []
        for owner in owners:
            seats.append(taken[owner])
            taken[owner] += 1
        self.owners, self.seats = torch.tensor([owners, seats], device=self.lm.device)
        self.seat_count = max(taken.values())
        self.full = len(owners) == len(self.prompt_lengths) * self.seat_count and owners == sorted(owners)

    def _by_prompt(self, x: Tensor, shared: Tensor) -> Tensor:
        """Each row of x [rows, h, r, m] times its prompt's matrix in shared [prompts, h, m, n]."""
        if self.full:  # the rows are in their seats already
            product = x.unflatten(0, (len(shared), -1)).transpose(1, 2).flatten(2, 3) @ shared
            return product.unflatten(2, (self.seat_count, -1)).transpose(1, 2).flatten(0, 1)
        seated = x.new_zeros(len(shared), x.shape[1], self.seat_count, *x.shape[2:])
        seated[self.owners, :, self.seats] = x
        return (seated.flatten(2, 3) @ shared).unflatten(2, (self.seat_count, -1))[self.owners, :, self.seats]

    def _mask(self, reach: Reach) -> Tensor:
        """[rows, 1, 1, longest prompt + own tokens]"""
        if not reach.masks:
            here, lengths = self.positions[:, None], self.prompt_lengths[self.owners, None]
            in_prompt = torch.arange(self.prompt_keys[0].shape[2], device=here.device)[None]
            own = lengths + torch.arange(self.length, device=here.device)
            allowed = torch.cat([reach.allowed(here, in_prompt) & (in_prompt < lengths), reach.allowed(here, own)], -1)
            reach.masks["rows"] = attention.additive(allowed, torch.float32)[:, None, None]
        return reach.masks["rows"]
