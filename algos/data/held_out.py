"""Choosing the training rows to hold out for evaluation."""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Sequence

from algos.data.options import DataOptions
from sharding import UserError


def hold_out(
    epoch: Sequence[int], prompt_hashes: Sequence[int], options: DataOptions, seed: int
) -> tuple[Sequence[int], Sequence[int]]:
    """The indices to train on, and those to evaluate on, each once. A prompt is never on both sides.

    Args:
        epoch: The indices of an epoch's rows, of which some may be repeated.
        prompt_hashes: For each index, a hash of that row's prompt.
        options: `eval_fraction` counts prompts, and `test_split_size` rows. With neither, nothing is held out.
        seed: It chooses the prompts.
    """
    if not (options.eval_fraction or options.test_split_size):
        return epoch, []
    distinct = dict.fromkeys(epoch)
    rows_by_prompt = Counter(prompt_hashes[index] for index in distinct)
    prompts = list(rows_by_prompt)
    stream = random.Random(f"held out {seed}")
    if options.test_split_size:
        asked = f"--test_split_size {options.test_split_size:g}"
        held = _prompts_for_rows(rows_by_prompt, options.test_split_size, stream)
    else:
        asked = f"--eval_fraction {options.eval_fraction}"
        held = set(stream.sample(prompts, max(1, round(options.eval_fraction * len(prompts)))))
    if len(held) == len(prompts):
        raise UserError(f"{asked} of {len(prompts)} prompts leaves none to train on. Lower it.")
    train = [index for index in epoch if prompt_hashes[index] not in held]
    return train, [index for index in distinct if prompt_hashes[index] in held]


def _prompts_for_rows(rows_by_prompt: Counter[int], size: float, stream: random.Random) -> set[int]:
    """Random prompts, until they have `size` rows or that share of the rows, rounded up as `datasets` does."""
    missing = size if size >= 1 else math.ceil(size * rows_by_prompt.total())
    held = set()
    for prompt in stream.sample(list(rows_by_prompt), len(rows_by_prompt)):
        if missing <= 0:
            break
        held.add(prompt)
        missing -= rows_by_prompt[prompt]
    return held
