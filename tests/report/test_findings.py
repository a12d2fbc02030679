"""Each finding has a real run that brings it about, and one that does not."""

import pytest

from algos import DPO, GRPO
from algos.report.findings import FindingDetector
from algos.report.log_reader import RunLog
from tests import tiny
from tests.report.test_page import Page


def low_tokens(completion_ids):
    """Rewards one habit, which a high learning rate then drives to the exclusion of all else."""
    return [-sum(ids) / len(ids) / 100 for ids in completion_ids]


def unbounded(completion_ids, trainer_state):
    return [reward * 2**trainer_state.global_step for reward in tiny.spread_reward(completion_ids)]


CALM = {"max_steps": 12, "optim": "adamw", "learning_rate": 1e-5, "max_completion_length": 30}
HASTY = {"learning_rate": 0.05, "reward_funcs": [low_tokens], "max_completion_length": 4}
CASES = {
    "Nothing is being learned": (GRPO(), {"reward_funcs": [tiny.listed_reward(1)], "max_steps": 3}, "--check"),
    "Most samples are cut off": (
        GRPO(),
        {"max_completion_length": 2, "max_steps": 3},
        "--max_completion_length from 2",
    ),
    "Entropy has collapsed": (GRPO(), HASTY | {"max_steps": 30}, "--temperature"),
    "The KL has run away": (GRPO(beta=1e-4), HASTY, "--beta from 0.0001"),
    "Gradients are exploding": (GRPO(scale_rewards="none"), {"reward_funcs": [unbounded]}, "With --beta 0"),
    "Both answers are becoming less likely": (DPO(loss_type="apo_down"), {"learning_rate": 0.01}, "sigmoid sft"),
    "Importance weights remove much of the gradient": (
        GRPO(),
        {"max_staleness": 2, "vllm_importance_sampling_mode": "sequence_mask", "learning_rate": 0.02, "max_steps": 4},
        "--vllm_importance_sampling_mode token_truncate",
    ),
}


def trained(run, algorithm, overrides):
    settings = {name: x for name, x in CALM.items() if algorithm.needs_rewards or name != "max_completion_length"}
    return run(algorithm, **settings | {"write_report": True} | overrides).output_dir


@pytest.mark.parametrize("title", CASES)
def test_a_finding_is_given_once_in_the_terminal_and_in_the_report(run, caplog, title):
    algorithm, overrides, remedy = CASES[title]
    page = " ".join(Page(trained(run, algorithm, overrides) / "report.html").text.split())
    [said] = [record.getMessage() for record in caplog.records if record.getMessage().startswith(title)]
    assert remedy in said
    assert title in page
    assert remedy in page


@pytest.mark.parametrize("algorithm", [GRPO(beta=0.1), GRPO(), DPO()], ids=["grpo with a reference", "grpo", "dpo"])
def test_a_calm_run_has_none(run, caplog, algorithm):
    folder = trained(run, algorithm, {})
    assert not [title for title in CASES if title in caplog.text]
    # At this learning rate a reward moves only by chance.
    expected = "The change is within noise" if algorithm.needs_rewards else "No sign of trouble"
    assert expected in (folder / "report.html").read_text()


def test_a_resumed_run_counts_the_steps_before_it(run, model_dir, tmp_path, caplog):
    settings = {"model": model_dir, "output_dir": tmp_path / "run", "save_steps": 1, "resume_from_checkpoint": True}
    for steps in (1, 2):
        run(GRPO(), reward_funcs=[tiny.listed_reward(1)], max_steps=steps, **settings)
    assert caplog.text.count("Nothing is being learned: for 2 steps") == 1


def test_nan_is_found_alike_while_it_runs_and_from_the_log(run):
    config = RunLog.open(run(GRPO()).output_dir).config
    for broken in (float("nan"), None):
        [finding] = FindingDetector(
            config, 2, [{"step": 1, "grad_norm": 1}, {"step": 2, "grad_norm": broken}]
        ).found.values()
        assert "1 of 2 steps gave NaN" in finding.text


@pytest.mark.parametrize(("at_first", "alike_steps", "found"), [(0, 3, True), (0, 2, False), (0.75, 3, False)])
def test_a_collapse_is_found_when_skipped_samples_leave_no_entropy(at_first, alike_steps, found):
    varied = [{"entropy": 2, "frac_identical_samples": at_first}] * (10 - alike_steps)
    rows = varied + [{"frac_identical_samples": 1}] * alike_steps
    watch = FindingDetector({}, 10, [row | {"step": step, "reward": 0} for step, row in enumerate(rows, 1)])
    assert ("Entropy has collapsed" in watch.found) == found


@pytest.mark.parametrize(
    ("removed", "mode", "config", "remedy"),
    [
        (0.2, "sequence_mask", {}, None),
        (0.3, "sequence_truncate", {}, "token_truncate"),
        (0.3, "token_mask", {"vllm_importance_sampling_clip_min": 0.9}, "clip_min from 0.9"),
        (0.3, "token_truncate", {"max_staleness": 8}, "--max_staleness from 8"),
        (0.3, "token_truncate", {"max_staleness": 0}, "same model and precision"),
    ],
)
def test_the_remedy_for_removed_tokens_fits_the_settings(removed, mode, config, remedy):
    rows = [{"step": step, "sampling/frac_removed_tokens": removed} for step in (1, 2)]
    found = FindingDetector(config | {"vllm_importance_sampling_mode": mode}, 2, rows).found.values()
    assert [remedy in finding.text for finding in found] == ([True] if remedy else [])
