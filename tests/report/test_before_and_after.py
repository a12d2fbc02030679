"""Each reward before and after, its standard error, and what is said of a gain."""

import math
import re
import shutil
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev, variance

import numpy as np
import pytest
from scipy import stats

from algos import DPO, GRPO
from algos.base.reward_statistics import ClusteredMean
from algos.outputs.jsonl_logs import encode_row
from algos.report.change import Change, Comparison, Estimate
from algos.report.html_report import write_report
from algos.report.log_reader import RunLog
from algos.report.reward_findings import reward_findings
from algos.report.sample_reader import rows_of_step
from algos.report.summary import Summary
from tests import plain, tiny
from tests.report.test_page import ATTACK, Page

RELEASED = Path(__file__).parents[1] / "released/stored"
QUESTIONS = [{"prompt": f"What is {n} + 1?", "answer": n + 1} for n in range(24)]
SMALL = {"learning_rate": 0.01, "dataset": QUESTIONS, "prompts_per_step": 2, "max_completion_length": 4}


def never_right(completions):
    return [0.0] * len(completions)


def growing(completion_ids, trainer_state):
    return [trainer_state.global_step + score for score in tiny.spread_reward(completion_ids)]


def summary(result):
    return Summary.of(RunLog.open(result.output_dir))


def first_change(result):
    return summary(result).comparisons[0].changes[0]


def prompt_means(samples, steps):
    by_id = {}
    for sample in samples:
        if sample["step"] in steps:
            by_id.setdefault(sample["id"], []).append(sample["reward"])
    return [fmean(rewards) for rewards in by_id.values()]


def test_noise_is_what_a_t_test_over_prompts_cannot_tell_from_0():
    generator = np.random.default_rng(0)
    for prompts in [2, 3, 5, 8, 20, 61] * 20:
        before = generator.normal(size=(prompts, 1)) + generator.normal(size=(prompts, 4))
        after = before + generator.normal(0.3, 1, size=(prompts, 1))
        early, late = (ClusteredMean.of(dict(enumerate(scores.tolist()))) for scores in (before, after))
        change = Change.of_clusters("", early, late)
        test = stats.ttest_rel(after.mean(1), before.mean(1))
        assert change.difference / change.stderr == pytest.approx(test.statistic)
        assert change.is_noise == (test.pvalue > 0.05) or test.pvalue == pytest.approx(0.05, abs=0.002)
        other_prompts = ClusteredMean.of(dict(enumerate(after.tolist(), prompts)))
        welch = stats.ttest_ind(after.mean(1), before.mean(1), equal_var=False)
        assert change.difference / other_prompts.stderr_of_change(early) == pytest.approx(welch.statistic)


@pytest.mark.parametrize("held_out", [QUESTIONS[:6], None], ids=["held out", "training rows"])
def test_a_gain_in_one_reward_is_not_headlined_as_a_success(run, caplog, held_out):
    settings = SMALL | {"reward_funcs": [never_right, growing], "max_steps": 4, "write_report": True}
    folder = run(GRPO(num_generations=2), eval_dataset=held_out, **settings).output_dir
    page = Page(folder / "report.html").text
    for text in (caplog.text, page, (folder / "README.md").read_text()):
        assert re.search(r"One reward makes all the gain.*growing rose from .* never_right stayed at 0", text, re.S)
        assert re.search(r"Reward from never_right\D+0 +± 0\D+0 +± 0\D+0 +± 0\D+no change", text)
        assert re.search(r"Reward from growing\D+[\d.]+ +± [\d.]+\D+[\d.]+ +± [\d.]+", text)
    assert "No sign of trouble" not in page
    assert page.index("One reward makes") < page.index("Reward from never_right") < page.index("Weighted sum of")
    if held_out:
        assert re.search(r"Evaluation at step 4: reward .*, never_right 0 ± 0, growing [\d.]+ ± ", caplog.text)


def test_the_held_out_change_is_paired_also_after_a_resume_and_without_saved_samples(run, tmp_path):
    settings = SMALL | {"eval_dataset": QUESTIONS[:8], "learning_rate": 0.3, "save_steps": 1}
    unbroken = run(GRPO(num_generations=2), max_steps=2, **settings)
    samples = plain.read_lines(unbroken.output_dir / "eval_completions.jsonl")
    before, after = prompt_means(samples, [0]), prompt_means(samples, [2])
    change = first_change(unbroken)
    assert change.after.stderr == pytest.approx(stdev(after) / math.sqrt(8))
    assert change.stderr == pytest.approx(stdev(np.subtract(after, before)) / math.sqrt(8))
    assert change.stderr > 0

    settings |= {"output_dir": tmp_path / "broken", "resume_from_checkpoint": True, "log_completions": False}
    run(GRPO(num_generations=2), max_steps=1, **settings)
    resumed = run(GRPO(num_generations=2), max_steps=2, **settings)
    assert first_change(resumed) == change
    assert not (resumed.output_dir / "eval_completions.jsonl").exists()


def test_a_resume_that_measures_differently_says_so(run, tmp_path):
    settings = SMALL | {"output_dir": tmp_path / "run", "resume_from_checkpoint": True, "save_steps": 1}
    run(GRPO(num_generations=2), eval_dataset=QUESTIONS[:4], **settings)
    resumed = run(GRPO(num_generations=2, eval_temperature=0), max_steps=2, eval_dataset=QUESTIONS[4:8], **settings)
    assert "the rows changed and temperature went from 1.0 to 0" in summary(resumed).findings[0].text
    change = first_change(resumed)
    assert change.stderr == pytest.approx(math.hypot(change.before.stderr, change.after.stderr))


def test_other_pairs_after_a_resume_are_noticed(run, tmp_path):
    settings = {"output_dir": tmp_path / "run", "resume_from_checkpoint": True, "save_steps": 1, "learning_rate": 0.01}
    assert summary(run(DPO(), eval_dataset=tiny.PAIRS[:2], **settings)).findings == []
    swapped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in tiny.PAIRS[:2]]
    [finding] = summary(run(DPO(), eval_dataset=swapped, max_steps=2, **settings)).findings
    assert "the rows changed" in finding.text


def test_a_sum_that_rises_as_a_function_scores_more_samples_says_so(run):
    def when_parsed(answer, trainer_state):
        return [1.0 if gold <= 2 + 4 * trainer_state.global_step else None for gold in answer]

    rewards = [when_parsed, never_right]
    found = summary(run(GRPO(num_generations=2), eval_dataset=QUESTIONS[:8], reward_funcs=rewards, **SMALL))
    assert [change.verdict for change in found.comparisons[0].changes[:2]] == ["no change", "no change"]
    assert "the share of samples that when_parsed scored went from 25% to 75%" in found.findings[0].text


def test_a_function_adds_to_the_gain_only_for_the_samples_that_it_scores(run):
    def rare(answer, trainer_state):
        return [float(trainer_state.global_step) if gold <= 2 else None for gold in answer]

    def common(answer, trainer_state):
        return [trainer_state.global_step * (0.25 + (-1) ** gold) for gold in answer]

    found = summary(run(GRPO(num_generations=2), eval_dataset=QUESTIONS[:8], reward_funcs=[rare, common], **SMALL))
    [comparison] = found.comparisons
    assert [change.weight * change.difference for change in comparison.changes[:3]] == [0.25, 0.25, 0.5]
    assert [finding.title for finding in found.findings] == ["The change is within noise"]
    assert "The mean of rare is over the samples that it scored: 25% before and 25% after." in comparison.notes


def test_a_penalty_that_rises_is_for_the_worse_also_beside_a_function_that_never_scores(run):
    def silent(completions):
        return [None] * len(completions)

    silent.__name__ = "<i>"
    settings = SMALL | {"reward_funcs": [silent, growing], "reward_weights": [1, -2], "write_report": True}
    found = run(GRPO(num_generations=2), max_steps=6, **settings)
    assert (first_change(found).name, first_change(found).weight) == ("Reward from growing (weight -2)", -2)
    page = (found.output_dir / "report.html").read_text()
    assert set(re.findall(r'class="verdict (\w+)">(\w+)', page)) == {("worse", "rose"), ("worse", "fell")}
    assert r"There is no score from \<i\>." in (found.output_dir / "README.md").read_text()


@pytest.mark.parametrize(("eval_on_start", "note"), [(True, "is from step 2, the best by"), (False, "end at step 2")])
def test_no_figure_is_from_after_the_best_model(run, eval_on_start, note):
    settings = SMALL | {"reward_funcs": [growing], "eval_dataset": QUESTIONS[:2], "eval_steps": 2, "max_steps": 4}
    settings |= {"metric_for_best_model": "reward", "greater_is_better": False, "load_best_model_at_end": True}
    [comparison] = summary(run(GRPO(num_generations=2), eval_on_start=eval_on_start, **settings)).comparisons
    assert comparison.step == 2
    assert comparison.changes[0].after.value < 3
    assert note in comparison.notes[-1]


def test_a_steps_rows_are_found_in_a_damaged_log(tmp_path):
    path = tmp_path / "log.jsonl"
    rows = [
        {"step": step, "set": name, "text": "x" * (step * 37 % 200)}
        for step in range(0, 300, 2)
        for name in ("a", "ab", "a")
    ]
    path.write_bytes(b"\0\0 damaged\n".join(map(encode_row, rows)) + b'{"step": 300, "set": "a", "te')
    for step in range(303):
        of_step = [row for row in rows if row["step"] == step]
        assert list(rows_of_step(path, step)) == of_step
        assert list(rows_of_step(path, step, "a")) == of_step[::2]


@pytest.mark.parametrize("reuse", [{"num_iterations": 2}, {"steps_per_generation": 2}], ids=str)
def test_reused_samples_count_once(run, reuse, caplog):
    found = run(GRPO(num_generations=2), max_steps=8, **SMALL | reuse)
    before, after = prompt_means(found.samples, [1, 3]), prompt_means(found.samples, [5, 7])
    change = first_change(found)
    assert (change.before.value, change.after.value) == pytest.approx((fmean(before), fmean(after)))
    assert change.stderr == pytest.approx(math.sqrt((variance(before) + variance(after)) / len(before)))
    assert "the first and the last 2 batches" in caplog.text

    (found.output_dir / "completions.jsonl").unlink()
    batch_means = [row["reward"] for row in found.metrics[::2]]
    assert first_change(found).before.stderr == pytest.approx(stdev(batch_means[:2]) / math.sqrt(2))
    assert summary(found).comparisons[0].notes == ["± is the standard error over batches."]

    assert summary(run(GRPO(num_generations=2), max_steps=2, **SMALL | reuse)).comparisons == []
    assert "There is no before and after" in caplog.text


def test_training_rows_that_come_up_again_are_paired(run):
    found = run(GRPO(num_generations=2), **SMALL | {"dataset": QUESTIONS[:4], "max_steps": 4})
    differences = np.subtract(prompt_means(found.samples, [3, 4]), prompt_means(found.samples, [1, 2]))
    assert first_change(found).stderr == pytest.approx(stdev(differences) / 2)


def test_the_released_logs_give_what_they_can(tmp_path, jsonl):
    def with_timings(path):
        rows = plain.read_lines(path)
        return [row | ({"eval_runtime": 1} if "eval_reward" in row else {"step_time": 1}) for row in rows]

    stored = RELEASED / "format_1/reused_samples"
    shutil.copy(stored / "unbroken/completions.jsonl", tmp_path)
    jsonl(with_timings(stored / "unbroken/metrics.jsonl"), "metrics.jsonl")
    shutil.copy(stored / "run/config.yaml", tmp_path)
    [comparison] = Summary.of(RunLog.open(tmp_path)).comparisons
    assert comparison.notes == ["± is the standard error over prompts."]
    assert "batch" in comparison.basis

    # That release logged neither the held-out samples nor their number.
    rows = with_timings(RELEASED / "curves/grpo.jsonl")
    rows[0]["eval_reward"] = rows[0]["eval_rewards/spread/mean"] = 0.1
    for row in (rows[0], rows[-1]):
        row |= {"eval_rewards/accuracy/mean": 0.0, "eval_rewards/accuracy/std": 0.0}
    jsonl(rows, "metrics.jsonl")
    write_report(tmp_path / "report.html", [RunLog.open(tmp_path)])
    page = Page(tmp_path / "report.html").text
    assert re.search(r"One reward makes all the gain.*accuracy stayed at 0.*error unknown", page, re.S)


def moved(name, before, after, weight=1.0):
    return Change(
        name=name or "Weighted sum",
        before=Estimate(before),
        after=Estimate(after),
        stderr=0.02,
        is_reward=True,
        function=name,
        weight=weight,
    )


@pytest.mark.parametrize(
    ("functions", "titles"),
    [
        ([("a", 0, 0.5), ("b", 0, 0.2)], []),
        ([("a", 0, 0.5), ("b", 0, 0.2, 0)], []),
        ([("a", 0, 0.5), ("b", 0.5, 0.2, -1)], []),
        ([("a", 0.1, 0.11), ("b", 0, 0.5)], ["One reward makes all the gain"]),
        ([("a", 0.5, 0.3), ("b", 0, 0.5)], ["One reward makes all the gain"]),
        ([("a", 0, 0, 0), ("b", 0, 0.5)], ["One reward makes all the gain"]),
        ([("a", 0, 0), ("b", 0, 0.5), ("c", 0, 0.5)], ["Only some rewards make the gain"]),
        (
            [("a", 0, 0), ("b", 0, 0.1), ("c", 0, 0.03)],
            ["Only some rewards make the gain", "A reward's change is within noise"],
        ),
        ([("a", 0, 0), ("b", 0, 0.03)], ["One reward makes all the gain", "The change is within noise"]),
        ([("a", 0, 0.03), ("b", 0, 0.06)], ["A reward's change is within noise"]),
        ([("a", 0, 0.01), ("b", 0, 0.01)], ["The change is within noise"]),
        ([("a", 0.5, 0.1), ("b", 0, 0.1)], ["The reward has not risen"]),
        ([("a", 0, 0), ("b", 0, 0)], ["The reward has not risen"]),
    ],
)
def test_what_is_said_of_a_gain(functions, titles):
    parts = [moved(*function) for function in functions]
    total = moved(None, 0, sum(part.weight * part.difference for part in parts))
    comparison = Comparison(rows="rows", basis="", step=1, changes=[*parts, total], notes=[], differences=[])
    findings = reward_findings([comparison, replace(comparison, rows="others")], learns_from_rewards=True)
    assert [finding.title for finding in findings] == titles
    assert all(re.match(r"on rows, .*\. On others, ", finding.text) for finding in findings)


def test_each_set_has_its_figures_and_its_prompts_and_text_stays_text(run):
    def reward(completion_ids):
        return tiny.spread_reward(completion_ids)

    reward.__name__ = "<img>|[a](b)"
    sets = {"easy": QUESTIONS[:5], "odd": [{"prompt": "Why?", "id": ATTACK, "answer": ATTACK}]}
    folder = run(
        GRPO(num_generations=3), eval_dataset=sets, reward_funcs=[reward], write_report=True, **SMALL
    ).output_dir
    page = Page(folder / "report.html")
    assert not {"script", "img"} & set(page.tags)
    assert page.text.count(ATTACK) == 2
    easy = page.text.partition('Before and after, on the held-out set "easy"')[2].partition('set "odd"')[0]
    assert re.findall(r"What is (\d) \+ 1\?\s+Gold: (\d)", easy) == [(str(n), str(n + 1)) for n in range(4)]
    samples = [row for row in plain.read_lines(folder / "eval_completions.jsonl") if row["set"] == "easy"]
    shown = [samples[15 * step + 3 * row + index] for row in range(4) for step in (0, 1) for index in (0, 1)]
    assert re.findall(r"\(b\) ([\d.]+)", easy) == [f"{sample['reward']:.3g}" for sample in shown]
    card = (folder / "README.md").read_text()
    assert 'On the held-out set "odd", steps 0 and 1' in card
    assert r"| Reward from \<img\>\|\[a\](b) |" in card


def test_figures_after_dynamic_sampling_say_that_they_are_filtered(run):
    def varied_for_odd_answers(answer):
        return [float(gold % 2 and index % 2) for index, gold in enumerate(answer)]

    algorithm = GRPO(num_generations=2, dynamic_sampling=True)
    [comparison] = summary(run(algorithm, reward_funcs=[varied_for_odd_answers], max_steps=2, **SMALL)).comparisons
    assert "only the groups that dynamic sampling kept" in comparison.notes[-1]


def test_one_evaluation_is_shown_as_it_is(run):
    found = run(GRPO(num_generations=2), eval_dataset=QUESTIONS[:4], eval_on_start=False, **SMALL | {"max_steps": 2})
    assert [comparison.rows for comparison in summary(found).comparisons] == ["the training rows"]
    assert summary(found).measurements[0].value.startswith(f"{found.metrics[-1]['eval_reward']:.4g} ± ")


def test_a_share_of_pairs_has_its_standard_error(run):
    flipped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in tiny.PAIRS[:1]]
    accuracy = first_change(run(DPO(), eval_dataset=tiny.PAIRS[:3] + flipped, learning_rate=0.01))
    assert (accuracy.after.value, accuracy.after.stderr) == pytest.approx((0.75, stdev([1, 1, 1, 0]) / 2))
