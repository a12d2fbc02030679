"""Scoring a prefix that many rows are trained on, such as a system prompt, once for all of them.

The log-prob path shares prompts, but never a completion's tokens. Rows that start alike have the same log-probs there,
so one row can stand for all of them, and the others can take the prefix as their prompt:

    before   <s> [[prefix, rest 1]]      after   <s> [[prefix x 3, rest 1]]
             <s> [[prefix, rest 2]]              <s> prefix [[rest 2]]
             <s> [[prefix, rest 3]]                         [[rest 3]]
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from rollout.groups import Completion, Group
from rollout.text.template_text import common_prefix_length

MIN_TRAINED_PREFIX = 16  # tokens. Sharing fewer saves less than the extra segment costs


def share_trained_prefixes(rows: Sequence[Group]) -> list[Group]:
    """The sequences of `rows`, each of which has one completion, with the tokens that they start with scored once.

    Each completion gets `token_data["count"]`: for each token, the number of rows that it stands for, which is 0
    outside the mask. A sum over tokens that is weighted by it is the same as the plain sum over `rows`.
    """
    alike: dict[tuple[tuple[int, ...], ...], list[Group]] = defaultdict(list)
    for row in rows:
        [completion] = row.completions
        alike[tuple(row.prompt_ids), tuple(completion.ids[:MIN_TRAINED_PREFIX])].append(row)
    return [group for same_start in alike.values() for group in _share_prefix(same_start)]


def _share_prefix(rows: list[Group]) -> list[Group]:
    """`rows` have the same prompt. The first stays whole, and the others become one group."""
    first, *others = (row.completions[0] for row in rows)
    length = _prefix_length([first, *others])
    if not others or length < MIN_TRAINED_PREFIX:
        return [replace(row, completions=[_counted(row.completions[0], start=0)]) for row in rows]

    whole = _counted(first, start=0)
    whole.token_data["count"][:length] = [float(len(rows)) if is_trained else 0.0 for is_trained in first.mask[:length]]
    rests = [_counted(completion, start=length) for completion in others]
    return [
        replace(rows[0], completions=[whole]),
        replace(rows[1], prompt_ids=rows[1].prompt_ids + first.ids[:length], completions=rests),
    ]


def _prefix_length(completions: list[Completion]) -> int:
    """Up to where their ids and masks agree. Each keeps at least one token of its own."""
    same_ids = common_prefix_length(*(completion.ids[:-1] for completion in completions))
    same_masks = common_prefix_length(*(completion.mask for completion in completions))
    return min(same_ids, same_masks)


def _counted(completion: Completion, start: int) -> Completion:
    """The tokens of `completion` from `start` on, each of which stands for one row."""
    mask = completion.mask[start:]
    counts = [float(is_trained) for is_trained in mask]
    return Completion(completion.ids[start:], mask, finished=completion.finished, token_data={"count": counts})
