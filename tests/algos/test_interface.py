"""What an algorithm can ask for beyond log-probs, each against plain torch."""

import datetime
from dataclasses import dataclass, replace

import pytest
import torch

from algos import Algorithm, Critic, FrozenModel, OnlineAlgorithm, UserError, train
from algos.trainer import model_set
from rollout import Completion, Group
from rollout.logprobs import chunked_head, logits_request
from tests import plain, tiny
from tests.sharding.layouts import SPLIT, Outcome, job

ROWS = [row | {"weight": 1 + index} for index, row in enumerate(tiny.PAIRS)]


@dataclass(kw_only=True)
class Everything(Algorithm):
    judge: str = ""
    num_iterations: int = 1
    temperature: float = 0.8
    needs_columns = True
    needs_entropy_gradient = True

    @property
    def extra_models(self):
        return [FrozenModel("judge", self.judge), FrozenModel("guide", self.judge, gives_logits=True)]

    def encode(self, row, encoder):
        prompt_ids, [answer] = encoder.completions(row.prompt, [row.text("chosen")])
        answer.mask[1] = False
        return Group(prompt_ids, [answer], columns=row.columns)

    def collect(self, step):
        batch = step.forward(step.rows)
        batch.set_advantages(batch.logps - batch.frozen_logps["judge"])
        batch.store("entropy", batch.entropy)
        batch.store("lengths", batch.lengths)
        assert torch.equal(batch.stored("lengths"), (batch.lengths * batch.mask).float())
        return step.rows

    def step_statistics(self, groups, forward):
        return {"lowest": float(forward(groups).logps.min())}

    def reduce_logits(self, logits, guide):
        return {"distance": (logits - guide).square().mean(-1), "largest": logits.amax(-1)}

    def loss(self, batch):
        weights = torch.tensor([[columns["weight"]] for columns in batch.columns])
        terms = (
            batch.advantages * batch.logps / batch.statistics["lowest"]
            + weights * batch.entropy * batch.stored("entropy")
            + (batch.ids % 3) * batch.from_logits["distance"]
            - batch.from_logits["largest"]
        )
        return {"loss": batch.token_mean(terms)}


@pytest.mark.parametrize("path", ["packed", "plain"])
def test_every_output_has_its_plain_value_and_gradient(run, saved_model, tokenizer, monkeypatch, path):
    monkeypatch.setattr(chunked_head, "CHUNK_LOGITS", 32 * tiny.VOCABULARY)
    settings = {"dataset": ROWS, "prompt_format": "plain", "logprob_path": path, "max_tokens_per_microbatch": 45}
    ours = run(Everything(judge=str(saved_model("qwen3"))), **settings)
    judge = tiny.make_model("qwen3")

    def loss_of(model):
        parts = []
        for row in ROWS[:3]:
            start = len(tokenizer.encode(row["prompt"]))
            ids = torch.tensor([[*tokenizer.encode(row["prompt"] + row["chosen"]), tiny.EOS]])
            kept = [index for index in range(start, ids.shape[1]) if index != start + 1]
            before = [index - 1 for index in kept]
            logits = model(ids).logits[0, before] / 0.8
            parts.append((logits, judge(ids).logits[0, before].detach() / 0.8, ids[0, kept], row["weight"]))
        logits, guide, ids = (torch.cat([part[index] for part in parts]) for index in range(3))
        weights = torch.cat([torch.full([len(part[0])], part[3]) for part in parts])
        policy = torch.distributions.Categorical(logits=logits)
        logps = policy.log_prob(ids)
        advantages = logps.detach() - torch.distributions.Categorical(logits=guide).log_prob(ids)
        assert ours.metrics[0]["lowest"] == pytest.approx(logps.min().item(), rel=1e-5)
        terms = advantages * logps / logps.detach().min() + weights * policy.entropy() * policy.entropy().detach()
        return (terms + (ids % 3) * (logits - guide).square().mean(-1) - logits.amax(-1)).mean()

    ours.assert_update(loss_of)


def test_they_are_the_same_on_two_ranks_and_after_a_resume(two_ranks, saved_model, tmp_path):
    # With a router's loss each sequence has its own pass, and the ranks fill up with dummy passes.
    model = saved_model("mixtral")
    algorithm = Everything(judge=str(saved_model("qwen3")), num_iterations=2)
    settings = {"dataset": ROWS, "save_steps": 1, "max_steps": 2, "router_aux_loss_coef": 0.01}
    alone = Outcome(tmp_path / "alone", [job(algorithm, model, tmp_path / "alone", **settings)()])
    for sharding in SPLIT:
        folder = tmp_path / sharding
        Outcome(folder, two_ranks(job(algorithm, model, folder, sharding=sharding, **settings))).assert_same(alone)
    resume = {"resume_from_checkpoint": str(tmp_path / "alone/checkpoint-1")}
    resumed = Outcome(tmp_path / "again", [job(algorithm, model, tmp_path / "again", **resume, **settings)()])
    torch.testing.assert_close(resumed.weights, alone.weights, rtol=0, atol=0)


def test_a_column_that_no_checkpoint_could_hold_is_refused(run, model_dir):
    rows = [row | {"day": datetime.date(2020, 1, 1)} for row in ROWS]
    with pytest.raises(UserError, match=r"The column 'day' .* is not plain JSON"):
        run(Everything(judge=str(model_dir), num_iterations=2), dataset=rows)


def test_check_knows_the_metrics_of_such_an_algorithm(run, model_dir):
    settings = {"dataset": ROWS, "eval_dataset": ROWS[:2], "check": True}
    assert run(Everything(judge=str(model_dir)), metric_for_best_model="lowest", **settings).metrics == []
    with pytest.raises(UserError, match="must be one of: eval_entropy, eval_loss, eval_lowest"):
        run(Everything(judge=str(model_dir)), metric_for_best_model="lowst", **settings)


@dataclass(kw_only=True)
class Plain(OnlineAlgorithm):
    def advantages(self, group):
        return group.rewards


def test_what_is_not_asked_for_is_not_computed(run, monkeypatch):
    passes = []
    forward = model_set.ModelSet.forward
    monkeypatch.setattr(model_set.ModelSet, "forward", lambda *a, **k: passes.append(1) or forward(*a, **k))
    monkeypatch.delattr(logits_request.RequestedScores, "__call__")
    run(Plain(num_generations=2))
    assert len(passes) == 1


def test_a_completion_is_skipped_only_if_all_its_token_advantages_are_zero(run):
    class FirstToken(Plain):
        def collect(self, step):
            groups = super().collect(step)
            for group in groups:
                [sample] = group.completions
                advantages = [1.0] + [0.0] * (len(sample.ids) - 1)
                group.completions = [replace(sample, advantage=0.0, token_advantages=advantages)]
            return groups

    ours = run(FirstToken(num_generations=1))
    tokens = sum(len(sample["completion_ids"]) for sample in ours.samples)

    def loss_of(model):
        return -sum(plain.logps(model, s["prompt_ids"], s["completion_ids"])[0] for s in ours.samples) / tokens

    ours.assert_update(loss_of)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"loss": lambda self, batch: batch.values}, "batch.values.*Declare a Critic"),
        ({"loss": lambda self, batch: batch.columns}, "batch.columns.*needs_columns"),
        ({"reduce_logits": lambda self, logits: {"all": logits}}, "one value for each token"),
        ({"extra_models": [Critic(), Critic()]}, "can have one Critic"),
        ({"extra_models": Critic()}, "has to be a property that returns a list"),
        ({"scalar_head": True}, "sets scalar_head, so it can have no samples"),
    ],
)
def test_a_mistake_in_the_algorithm_is_named(run, members, message):
    with pytest.raises(UserError, match=message):
        run(type("Mistaken", (Plain,), members)())


def test_an_algorithms_own_default_yields_to_a_flag(model_dir, tmp_path):
    class Eager(Algorithm):
        flag_defaults = {"learning_rate": 0.5}  # noqa: RUF012

        def encode(self, row, encoder):
            return Group([5], [Completion([6])])

        def loss(self, batch):
            return {"loss": -batch.token_mean(batch.logps)}

    settings = {"model": model_dir, "dataset": ROWS, "max_steps": 1, "write_report": False}
    assert train(Eager(), output_dir=tmp_path / "a", **settings).metrics[0]["learning_rate"] == 0.5
    assert train(Eager(), output_dir=tmp_path / "b", learning_rate=0.1, **settings).metrics[0]["learning_rate"] == 0.1
