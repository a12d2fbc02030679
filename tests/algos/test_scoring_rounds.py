"""A step or an evaluation may call a reward several times. Every call counts, and so does every row without a score."""

import time
from statistics import fmean

import pytest

from algos import GRPO
from sharding import UserError
from tests import tiny

HELD_OUT = [{"prompt": f"Row {number}?", "answer": number} for number in range(100, 120)]


def test_a_logged_metric_is_the_mean_over_all_rounds_of_dynamic_sampling(run):
    seen = []

    def reward(answer, log_metric):
        seen.extend(answer)
        log_metric("mean_answer", fmean(answer))
        return [index % 2 * (gold > 2) for index, gold in enumerate(answer)]  # the first two rows teach nothing

    [row] = run(GRPO(num_generations=2, dynamic_sampling=True), reward_funcs=[reward]).metrics
    assert seen[::2] == [0, 2, 4, 6, 8]
    assert row["mean_answer"] == pytest.approx(4)


def test_one_bad_row_in_a_later_round_is_not_most_of_the_step(run):
    def reward(answer):
        assert 6 not in answer
        return [index % 2 * (gold > 0) for index, gold in enumerate(answer)]

    [row] = run(GRPO(num_generations=2, dynamic_sampling=True), reward_funcs=[reward]).metrics
    assert (row["rewards/reward/failures"], row["dynamic_sampling/replaced_groups"]) == (2, 2)


@pytest.mark.parametrize("generations", [2, 6])
def test_a_time_limit_that_suits_a_step_suits_an_evaluation(run, tmp_path, generations):
    def slow_judge(answer):
        with (tmp_path / "calls").open("a") as calls:
            print(len(answer), file=calls)
        if len(answer) > 6:
            time.sleep(1e6)
        return answer

    algorithm = GRPO(num_generations=2, num_generations_eval=generations)
    found = run(algorithm, reward_funcs=[slow_judge], reward_timeout=3, eval_dataset=HELD_OUT, eval_on_start=False)
    assert max(map(int, (tmp_path / "calls").read_text().split())) == 6
    evaluation = found.metrics[-1]
    assert (evaluation["eval_reward"], evaluation["eval_rows"], evaluation["eval_unscored_rows"]) == (109.5, 20, 0)


@pytest.mark.parametrize("how", ["fails", "fails beside another reward", "gives no score"])
def test_unscored_rows_are_counted_beside_the_figure(run, caplog, how):
    def judge(answer):
        assert how == "gives no score" or max(answer) < 108
        return [1 if gold < 108 else None for gold in answer]

    caplog.set_level("INFO")
    rewards = [judge, tiny.listed_reward(0)] if "another" in how else [judge]
    found = run(GRPO(num_generations=2), reward_funcs=rewards, eval_dataset=HELD_OUT, write_report=how == "fails")
    count = "12 of 20 rows not fully scored"
    for start in ("Evaluation at step 0: reward", "At step 1, "):
        assert [count in line for line in caplog.text.splitlines() if start in line] == [True]
    assert (found.metrics[-1]["eval_unscored_rows"], found.metrics[-1]["eval_rows"]) == (12, 20)
    assert count in (found.output_dir / "README.md").read_text()
    if how == "fails":
        page = (found.output_dir / "report.html").read_text()
        assert f"At step 1, {count}" in page
        assert f"Up to {count}" in page


def test_a_reward_that_scores_no_held_out_row_stops_the_run(run):
    with pytest.raises(UserError, match=r"(?s)every completion.*ZeroDivisionError"):
        run(GRPO(num_generations=2), reward_funcs=[lambda: 1 / 0], eval_dataset=HELD_OUT)
