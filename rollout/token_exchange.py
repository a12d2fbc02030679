"""Sending samples between ranks. A sample's tokens stay in the rank that has sampled it, until another needs them."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rollout.groups import Completion
from rollout.token_storage import TokenArrays

if TYPE_CHECKING:
    from sharding import Ranks

_EPISODE_TEXTS = ("prompt", "messages")
_TOKENS_IN_A_GATHER = 2**24  # from all ranks together. Their pickles take about 250 MB beside the samples themselves


class _SampleContent(NamedTuple):
    """The parts of a sample that grow with its length."""

    arrays: TokenArrays | None
    text: str
    episode_texts: dict[str, Any]


def share_samples(own: Mapping[int, list[Completion]], ranks: Ranks, with_tokens: bool) -> list[list[Completion]]:
    """The completions of all ranks' rows, in the order of the rows. This rank's are the objects that it has given.

    Args:
        own: The completions that this rank has sampled, by the index of their row in the whole batch.
        ranks: The run's processes, all of which make this call.
        with_tokens: Whether to send their tokens and text too. If not, `make_microbatches` fetches those that a rank
            trains on, and `Completion.has_tokens` is False for the others.
    """
    is_everywhere = with_tokens or ranks.size == 1
    for row in own.values():
        for completion in row:
            completion.compact()
            assert completion._summary is not None
            completion._summary = completion._summary._replace(sampled_in=ranks.rank, is_everywhere=is_everywhere)
    if is_everywhere:
        messages = _in_messages(own, _TOKENS_IN_A_GATHER // ranks.size)
    else:
        messages = [{index: [_without_content(completion) for completion in row] for index, row in own.items()}]

    by_row: dict[int, list[Completion]] = {}
    is_done = False
    while not is_done:
        message = messages.pop() if messages else {}
        by_rank = ranks.gather((message, len(messages)))
        for rows, _ in by_rank:
            by_row |= rows
        is_done = not any(remaining for _, remaining in by_rank)
    by_row |= own
    return [by_row[index] for index in sorted(by_row)]


def fetch_tokens(completions: Sequence[Completion], wanted: Sequence[Completion], ranks: Ranks) -> None:
    """Give some completions their tokens and text in this rank, from the ranks that have sampled them.

    Args:
        completions: The same list in every rank. A completion is asked for by its place in it.
        wanted: Those of them that this rank needs, which may be none.
        ranks: The run's processes, all of which make this call.
    """
    if all(completion._summary is None or completion._summary.is_everywhere for completion in completions):
        return

    def own_content(index: int) -> _SampleContent | None:
        completion = completions[index]
        return _content_of(completion) if completion.sampled_in == ranks.rank else None

    lacking = {completion for completion in wanted if not completion.has_tokens}
    indices = [index for index, completion in enumerate(completions) if completion in lacking]
    for index, content in ranks.fetch(indices, own_content).items():
        _add_content(completions[index], content)


def _in_messages(rows: Mapping[int, list[Completion]], tokens: int) -> list[dict[int, list[Completion]]]:
    """Split `rows` into parts of about so many `tokens`."""
    messages: dict[int, dict[int, list[Completion]]] = defaultdict(dict)
    total = 0
    for index, row in rows.items():
        messages[total // tokens][index] = row
        total += sum(completion.length for completion in row)
    return list(messages.values())


def _without_content(completion: Completion) -> Completion:
    light = copy.copy(completion)
    del light._arrays, light.text
    if completion.episode:
        light.episode = copy.copy(completion.episode)
        for name in _EPISODE_TEXTS:
            delattr(light.episode, name)
    return light


def _content_of(completion: Completion) -> _SampleContent:
    episode_texts = {name: getattr(completion.episode, name) for name in _EPISODE_TEXTS if completion.episode}
    return _SampleContent(completion._arrays, completion.text, episode_texts)


def _add_content(completion: Completion, content: _SampleContent) -> None:
    """A field that the algorithm has set since, as it does in all ranks, keeps that value."""
    completion._arrays = content.arrays
    vars(completion).setdefault("text", content.text)
    if completion.episode:
        for name, value in content.episode_texts.items():
            vars(completion.episode).setdefault(name, value)
