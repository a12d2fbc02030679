"""What an update costs: host waits, compilations, and the figures that each step logs."""

import math

import pytest
import torch

from algos import DPO, GRPO, ReMax, RunError
from algos.trainer import learner, throughput
from algos.trainer.learner import Learner
from rollout.engines.torch import sequence_sampler
from sharding.backends.replicated import Replicated
from tests.waits import HostWaits


def waits_in_a_step(run, monkeypatch, algorithm, **settings):
    """The number of micro-batches, the waits until the last backward, and the fetches that follow it."""
    waits, marks = HostWaits(), []
    learn, backward, fetch = Learner.run, Replicated.backward, learner.move_scores_to_host
    fetches = []

    def watched_run(self, groups):
        with waits:
            return learn(self, groups)

    def watched_backward(self, loss):
        backward(self, loss)
        marks.append(waits.count)

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "run", watched_run)
        patch.setattr(Replicated, "backward", watched_backward)
        patch.setattr(learner, "move_scores_to_host", lambda *arguments: fetches.append(1) or fetch(*arguments))
        run(algorithm, **settings)
    return len(marks), waits.calls[: marks[-1]], len(fetches)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (GRPO(beta=0.1), {"bf16": True, "gradient_checkpointing": True}),
        (GRPO(), {"rollout": "examples.engine:SecondCopy", "max_completion_length": 3}),
        (ReMax(beta=0.1), {"use_peft": True}),
        (DPO(), {}),
    ],
    ids=["grpo", "importance weights", "remax", "dpo"],
)
def test_the_host_waits_once_however_many_micro_batches_there_are(run, monkeypatch, algorithm, settings):
    few, many = (
        waits_in_a_step(run, monkeypatch, algorithm, max_tokens_per_microbatch=tokens, **settings)
        for tokens in (1000, 20)
    )
    assert many[0] >= 3 * few[0]
    assert few[1:] == many[1:] == ([], 1)


def test_adamw_is_fused_and_its_norm_is_read_only_after_its_step(run, monkeypatch):
    waits, seen, step = HostWaits(), [], Replicated.step

    def watched(self, learning_rate):
        self.optimizer.register_step_pre_hook(lambda *_: seen.append((waits.count, self.optimizer.defaults["fused"])))
        with waits:
            return step(self, learning_rate)

    monkeypatch.setattr(Replicated, "step", watched)
    run(DPO(), optim="adamw", learning_rate=1e-3, max_grad_norm=0.1)
    assert seen == [(0, True)]
    assert waits.calls == ["__float__"]


def test_each_step_logs_its_throughput(run, monkeypatch):
    monkeypatch.setattr(throughput, "matmul_rate", lambda *_: 1e9)
    found = run(GRPO(beta=0.1, num_generations=3), prompts_per_step=1)
    [row] = found.metrics
    prompt = len(found.samples[0]["prompt_ids"])
    answers = sum(len(sample["completion_ids"]) for sample in found.samples)
    body = sum(weight.numel() for weight in found.model.model.layers.parameters() if weight.ndim == 2)
    flop = 6 * (body * (prompt + answers) + found.model.lm_head.weight.numel() * answers)
    assert row["perf/mfu"] == pytest.approx(flop / row["forward_backward_time"] / 1e9)
    assert row["perf/tokens_per_second"] == pytest.approx((3 * prompt + answers) / row["step_time"])
    assert 0.05 < row["perf/peak_memory_gb"] < 50


def test_measuring_the_matmul_rate_draws_none_of_the_runs_random_numbers():
    before = torch.get_rng_state()
    assert throughput.matmul_rate.__wrapped__(torch.device("cpu"), torch.float32) > 0
    assert torch.equal(torch.get_rng_state(), before)


def test_the_gap_limit_holds_for_the_built_in_sampler(run, monkeypatch):
    next_tokens = sequence_sampler.next_tokens
    monkeypatch.setattr(sequence_sampler, "next_tokens", lambda logits, *rest: next_tokens(logits.roll(1, -1), *rest))
    with pytest.raises(RunError, match=r"both have the same weights.*--bf16 false"):
        run(GRPO())
    assert run(GRPO(), max_sampling_logp_difference=0).metrics[0]["sampling/sampling_logp_difference/mean"] > 0.2


def test_compiled_layers_give_the_same_update_and_are_not_compiled_again_for_a_new_length(run):
    graphs = []

    class Counting(DPO):
        def collect(self, step):
            graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
            return super().collect(step)

    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    settings = {"max_steps": 3, "prompts_per_step": 2, "learning_rate": 0.01, "gradient_checkpointing": True}
    compiled = run(Counting(), torch_compile=True, **settings)
    assert graphs[0] < graphs[1] == graphs[2]
    # Only attention, which is not compiled, may break a layer's graph.
    assert [cause for cause in torch._dynamo.utils.counters["graph_break"] if "compiler.disable" not in cause] == []
    assert compiled.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    torch.testing.assert_close(compiled.weights, run(DPO(), **settings).weights, rtol=0, atol=1e-5)
