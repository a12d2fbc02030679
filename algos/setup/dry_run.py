"""What `--check` prints. It loads no weights."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from statistics import fmean

import numpy as np

from algos.data.dataset_stats import DatasetStats
from algos.data.splits import DatasetSplits
from algos.trainer.episode_scoring import EpisodeFailureMonitor, episode_reward_input
from algos.trainer.step_schedule import Schedule
from rewards import RewardInput, Scorer, gold_of
from rollout import Completion, EpisodeRunner, Group
from sharding import printable

_TRAINED_START = "[["
_TRAINED_END = "]]"
_TRIED_ROWS = 8
_WRONG_ANSWER = "The answer is 918273645."
_NEUTRAL_ANSWER = "Here is a short reply, which tries to be of help."


def print_lines(lines: Sequence[str]) -> None:
    """Print `lines`, with escapes for control characters, and for those that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(printable("\n".join(lines)).encode(encoding, "backslashreplace").decode(encoding))


def describe_data(data: DatasetSplits, schedule: Schedule | None) -> Iterator[str]:
    """What became of the rows, their lengths, the first one as the model sees it, and any steps."""
    for stats in data.stats:
        source = f" in {stats.source}" if stats.source else ""
        became = f", which make {len(stats.lengths)}" if len(stats.lengths) != stats.rows_kept else ""
        yield f"The {stats.name} data{source}: {stats.rows_read} rows read, {stats.rows_kept} kept{became}."
        for report in stats.drop_reports:
            yield f"  Dropped {report}."
        yield f"  {stats.layout_report}"
        yield from _describe_lengths(stats, data.answers_per_row)
    yield from data.source_reports

    first = data.train[0]
    decode = data.encoder.tokenizer.decode
    prompt = decode(first.prompt_ids)
    answers = [_with_trained_tokens_marked(completion, decode) for completion in first.completions]
    if len(first.prompt_ids) == len(answers) == 1:  # it is trained on throughout
        yield f"The first row, as the model sees it: {prompt + answers[0]!r}"
    else:
        yield f"The first prompt, as the model sees it: {prompt!r}"
        for number, answer in enumerate(answers, 1):
            yield f"  Answer {number}: {answer!r}"
    if schedule is None:
        return
    if first.completions:
        yield f"  Only the tokens between {_TRAINED_START} and {_TRAINED_END} are trained on."
    else:
        stop_tokens = ", ".join(repr(decode([token])) for token in sorted(data.encoder.stop_ids))
        yield f"  Only the sampled tokens are trained on. The tokenizer and template end a sample at: {stop_tokens}."
    yield (f"{schedule.describe()} {len(data.train)} rows to train on, {len(data.held_out)} to evaluate on.")


def try_rewards(data: DatasetSplits, scorer: Scorer, episodes: EpisodeRunner | None = None) -> Iterator[str]:
    """Each reward's score for the first rows' gold answers, and for a wrong one. Either is one turn of any episode."""
    rows = data.train[:_TRIED_ROWS]
    golds = [gold_of(row.columns) for row in rows]
    has_gold = any(gold is not None for gold in golds)
    tried = "gold answers" if has_gold else "a placeholder answer (no column has a gold)"
    answers = [[_NEUTRAL_ANSWER if gold is None else str(gold), _WRONG_ANSWER] for gold in golds]
    inputs = []
    if episodes:
        groups = rehearsed_episodes(episodes, rows, answers)
        inputs = [episode_reward_input(group, episodes) for group in groups]
        yield f"The first episode starts from: {_opening_of(groups[0], data)!r}"
    else:
        for row, texts in zip(rows, answers, strict=True):
            ids = [data.encoder.tokenizer.encode(text, add_special_tokens=False) for text in texts]
            inputs.append(RewardInput(row.prompt, row.columns, texts, ids, row.where))

    pairs = scorer.score(inputs).by_row
    for name in scorer.names:
        if name not in pairs[0][0].by_function:
            yield f"The reward {name} is a model, whose weights are not loaded here, so it was not tried."
            continue
        right = [of_gold.by_function[name] for of_gold, _ in pairs]
        wrong = [of_wrong.by_function[name] for _, of_wrong in pairs]
        yield f"The reward {name}, on {len(rows)} rows: {_mean(right)} for {tried}, {_mean(wrong)} for a wrong one."
        if right == wrong and not episodes:  # which may well need more than one turn to score
            yield f"Warning: {name} gives both the same score. Unless it judges only form, check what it reads."


def rehearsed_episodes(runner: EpisodeRunner, rows: Sequence[Group], replies: Sequence[Sequence[str]]) -> list[Group]:
    """One-turn episodes of `rows` with these `replies`. Raises UserError if the environment fails in any."""
    groups = runner.rehearse(rows, replies)
    error = EpisodeFailureMonitor().record(groups, max_failures=0)
    if error is not None:
        raise error
    return groups


def _opening_of(group: Group, data: DatasetSplits) -> str:
    first = group.completions[0]
    own_tokens = first.episode.opening_tokens if first.episode else 0
    return data.encoder.tokenizer.decode(group.prompt_ids + first.ids[:own_tokens])


def _describe_lengths(stats: DatasetStats, answers_per_row: int) -> Iterator[str]:
    if answers_per_row == 1 and max(stats.prompt_lengths) == 1:
        yield f"  Tokens: {_percentiles(stats.lengths)}"
        return
    yield f"  Prompt tokens: {_percentiles(stats.prompt_lengths)}"
    if stats.lengths != stats.prompt_lengths:
        answer = "the answer" if answers_per_row == 1 else "the longer answer"
        yield f"  With {answer}: {_percentiles(stats.lengths)}"


def _with_trained_tokens_marked(completion: Completion, decode: Callable[[list[int]], str]) -> str:
    parts = []
    for is_trained, tokens in groupby(zip(completion.ids, completion.mask, strict=True), key=lambda pair: pair[1]):
        text = decode([token for token, _ in tokens])
        parts.append(f"{_TRAINED_START}{text}{_TRAINED_END}" if is_trained else text)
    return "".join(parts)


def _percentiles(lengths: Sequence[int]) -> str:
    names = ("min", "p50", "p90", "p99", "max")
    values = np.percentile(lengths, [0, 50, 90, 99, 100], method="nearest")
    return ", ".join(f"{name} {value}" for name, value in zip(names, values, strict=True))


def _mean(scores: list[float | None]) -> str:
    given = [score for score in scores if score is not None]
    return f"{fmean(given):.3g}" if given else "no score"
