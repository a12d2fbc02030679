"""An evaluation works in chunks, whose size changes none of its metrics."""

import pytest

from algos import DPO, GRPO
from tests import plain, tiny


def last_evaluation(result):
    return plain.without_timings(result.metrics[-1])


def test_a_reward_gets_one_chunk_at_a_time_and_the_metrics_cover_all_rows(run):
    call_sizes = []

    def reward(completion_ids, log_metric):
        call_sizes.append(len(completion_ids))
        log_metric("tokens", sum(map(len, completion_ids)) / len(completion_ids))
        return tiny.spread_reward(completion_ids)

    settings = {"reward_funcs": [reward], "eval_dataset": tiny.QUESTIONS, "eval_on_start": False}
    at_once = last_evaluation(run(GRPO(num_generations=2), **settings))
    assert call_sizes == [6, 6, 6]  # the step's 3 rows, and then the 6 held-out ones, as many at a time

    call_sizes.clear()
    chunked = last_evaluation(run(GRPO(num_generations=2), eval_chunk_size=4, **settings))
    assert call_sizes == [6, 6, 2, 4]
    assert chunked == pytest.approx(at_once)
    assert chunked["eval_tokens"] == pytest.approx(chunked["eval_completions/mean_length"])


def test_a_loss_is_normalized_over_all_chunks(run):
    algorithm = DPO(loss_type=["sigmoid", "sft"])
    at_once = last_evaluation(run(algorithm, eval_dataset=tiny.PAIRS))
    chunked = last_evaluation(run(algorithm, eval_dataset=tiny.PAIRS, eval_chunk_size=4))
    assert at_once["eval_rewards/margins"] != 0
    assert chunked == pytest.approx(at_once, rel=1e-4)
