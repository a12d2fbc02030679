"""The report tells from the metrics alone what kind of run it has, and what is worth saying about that."""

import json
import re

import pytest
import yaml
from huggingface_hub import ModelCard as HubCard

from algos.outputs.terminal import format_metrics
from algos.report.charts import draw_charts
from algos.report.findings import FindingDetector
from algos.report.html_report import write_report
from algos.report.log_reader import RunLog
from algos.report.model_card import ModelCard
from algos.report.summary import Summary, note_on_the_loss

CONFIG = {"algorithm": "Own", "model_name_or_path": "a/b", "dataset_name": "c/d", "prompts_per_step": 8, "seed": 0}
CONFIG |= {"learning_rate": 1e-5, "lr_scheduler_type": "linear", "optim": "adamw"}
ONE_SAMPLE = {"frac_identical_samples": 1, "completions/mean_length": 9, "completions/clipped_ratio": 0}


def supervised(step):
    return {"loss": 2 / step, "entropy": 2 / step**2, "mean_token_accuracy": 1 - 1 / step}


def unpaired(step):
    return {"loss": 0.5, "kl": 3, "rewards/chosen": step / 10, "rewards/rejected": -step / 10, "rewards/margins": step}


def classifier(step):
    return {"loss": 0.7 / step, "accuracy": 1 - 0.5 / step, "margin": step, "mean_reward": 0}


def distilled(step):
    return ONE_SAMPLE | {"loss": 1 / step, "entropy": 2 / step**2}


def distilled_and_scored(step):
    return distilled(step) | {"reward": 0, "reward_std": 0, "frac_reward_zero_std": 1}


def with_critic(step):
    rewards = {"reward": step / 100, "reward_std": 0.5, "frac_reward_zero_std": 1, "frac_zero_advantage": 1}
    losses = {"loss": 0, "loss/policy": 0, "loss/value": 1 / step, "kl": 0.01, "clip_ratio/region_mean": 0.1}
    return ONE_SAMPLE | rewards | losses | {"critic/explained_variance": 0.5, "critic/grad_norm": 1}


@pytest.fixture
def logged(tmp_path):
    """The log of a run whose steps have the metrics `of_step`, and whose evaluations the `held_out` ones."""

    def logged(of_step, steps=12, held_out=None, **config):
        rows = [{"step": n, "step_time": 1, "grad_norm": 1} | of_step(n) for n in range(1, steps + 1)]
        for step, metrics in (held_out or {}).items():
            rows.append({"step": step, "eval_runtime": 1} | {f"eval_{name}": x for name, x in metrics.items()})
        (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (tmp_path / "config.yaml").write_text(yaml.dump(CONFIG | config))
        return RunLog.open(tmp_path)

    return logged


def changes(record):
    [comparison] = Summary.of(record).comparisons
    return comparison.changes


def findings(record):
    return FindingDetector(record.config, len(record.steps), record.rows).found


@pytest.mark.parametrize(
    ("of_step", "figures"),
    [
        (supervised, ["Loss", "Token accuracy"]),
        (unpaired, ["Loss", "Reward margin"]),
        (classifier, ["Loss", "Accuracy", "Margin"]),
        (distilled, ["Loss", "Tokens in a sample"]),
        (distilled_and_scored, ["Loss", "Reward", "Tokens in a sample"]),
        (with_critic, ["Reward", "Tokens in a sample", "Variance that the critic explains"]),
    ],
)
def test_a_healthy_run_has_its_own_figures_and_no_finding(logged, of_step, figures):
    record = logged(of_step)
    assert [change.name for change in changes(record)] == figures
    assert findings(record) == {}
    assert bool(note_on_the_loss(record)) == (of_step is with_critic)


def test_the_charts_suit_the_run(logged):
    def legends(record):
        return {chart.title: [label for label, _ in chart.legend] for chart in draw_charts({"run": record})}

    charts = legends(logged(classifier, held_out={0: classifier(1), 12: classifier(12)}))
    assert list(charts.items())[:2] == [("Loss", ["loss", "eval_loss"]), ("Accuracy", ["accuracy", "eval_accuracy"])]
    charts = legends(logged(with_critic))
    assert (charts["Parts of the loss"], charts["Critic"]) == (["policy", "value"], ["explained_variance"])
    assert charts["Wasted samples"] == ["completions/clipped_ratio"]


@pytest.mark.parametrize(
    ("of_step", "losses", "is_found"),
    [(supervised, (2, 1, 1.2), True), (supervised, (2, 1, 1.01), False), (lambda n: {"loss": n}, (1, 6, 12), False)],
    ids=["rising", "flat", "diverging"],
)
def test_overfitting_is_a_held_out_loss_that_rises_alone(logged, tmp_path, of_step, losses, is_found):
    record = logged(of_step, held_out={6 * index: {"loss": loss} for index, loss in enumerate(losses)})
    loss = changes(record)[0]
    assert (loss.name, loss.before.value, loss.after.value) == ("Loss", losses[0], losses[2])
    assert list(findings(record)) == ["The model is overfitting"] * is_found
    if is_found:
        write_report(tmp_path / "report.html", [record])
        assert "rose from 1 at step 6 to 1.2" in (tmp_path / "report.html").read_text()


def test_with_a_critic_only_rewards_that_never_differ_teach_nothing(logged):
    record = logged(lambda n: with_critic(n) | {"reward": 0, "reward_std": 0}, num_generations=1)
    assert re.search("all rewards were equal.*too hard", findings(record)["Nothing is being learned"].text)


def test_a_critic_gets_time_to_learn(logged):
    def useless(step):
        return with_critic(step) | {"critic/explained_variance": -0.3}

    assert findings(logged(useless, steps=40)) == {}
    assert list(findings(logged(useless, steps=60))) == ["The critic predicts nothing"]


def test_advice_names_only_flags_that_would_help(logged):
    exploding = findings(logged(lambda n: supervised(n) | {"grad_norm": 3**n}))["Gradients are exploding"]
    assert "--beta" not in exploding.text
    falling = logged(lambda n: unpaired(n) | {"rewards/chosen": -n / 10}, beta=0.1, desirable_weight=1)
    assert findings(falling)["Both answers are becoming less likely"].text.endswith("--desirable_weight.")


def test_log_probs_that_are_low_from_the_start_have_not_fallen(logged):
    assert findings(logged(lambda _: {"rewards/chosen": -8, "rewards/rejected": -9}, beta=2)) == {}


def test_pass_at_k_and_the_standard_error_stand_beside_the_reward(logged):
    before = {"reward": 0.25, "reward_stderr": 0.02, "pass@10": 0.5, "pass@2": 0.3}
    reward, *chances = changes(logged(with_critic, held_out={0: before, 12: before | {"reward_stderr": 0.03}}))
    assert (str(reward.before), str(reward.after)) == ("0.25 ± 0.02", "0.25 ± 0.03")
    assert [change.name for change in chances] == ["pass@2", "pass@10"]
    line = format_metrics(before | {"loss/value": 1}, ["reward", "loss/value"])
    assert line == "reward 0.25 ± 0.02, loss/value 1, pass@10 0.5, pass@2 0.3"


def test_an_evaluation_has_its_own_findings_and_its_text_stays_text(logged, tmp_path):
    (tmp_path / "evaluation_state.json").touch()
    (tmp_path / "completions.jsonl").write_text(
        json.dumps({"step": 0, "prompt": "<img>", "completion": "<img>"}) + "\n"
    )
    metrics = {"reward": 0.4, "reward_std": 0.2, "pass@1": 0, "completions/clipped_ratio": 0.9, "rows": 5}
    write_report(tmp_path / "report.html", [logged(None, steps=0, held_out={0: metrics}, pass_reward="<img>")])
    page = (tmp_path / "report.html").read_text()
    assert [title in page for title in ("No sample counts as right", "Most samples are cut off")] == [True, True]
    assert (page.count("&lt;img&gt;"), page.count("<img>")) == (4, 0)


@pytest.mark.parametrize(
    ("head", "tag"), [("CausalLM", "text-generation"), ("SequenceClassification", "text-classification")]
)
def test_the_card_says_what_kind_of_model_it_is(logged, tmp_path, head, tag):
    logged(classifier)
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [f"LlamaFor{head}"]}))
    ModelCard([]).on_end(tmp_path)
    card = HubCard((tmp_path / "README.md").read_text())
    assert card.data.pipeline_tag == tag
    assert ("AutoModelForSequenceClassification" in card.text) == (head != "CausalLM")
