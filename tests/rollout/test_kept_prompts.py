"""A group that is split into micro-batches computes its prompt once, and gives the plain update."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from algos import GRPO, PPO, Distill
from rollout import LogProbPath, choose_logprob_path, completions_of, make_microbatches
from rollout.logprobs import path_selection
from rollout.logprobs.pass_schedule import PassScheduler
from rollout.logprobs.path_selection import PACKED_MODEL_TYPES
from sharding import Ranks, SharderOptions, UserError, make_sharder
from sharding.backends.replicated import Replicated
from tests import plain, tiny
from tests.microbatch_updates import assert_plain, update

SHAPES = ((30, (9, 1, 4, 7, 8, 3)), (2, (5, 3)))
BUDGET = 41
PASSES = [29, 9, 10, 10, 8]  # the prompt, three pieces that each begin with its last token, and the other group


@pytest.mark.parametrize("kind", sorted(PACKED_MODEL_TYPES))
def test_each_architecture_computes_the_prompt_once_and_gives_the_plain_update(kind):
    found = update(SHAPES, BUDGET, kind)
    assert found.tokens == found.reference_tokens == PASSES
    assert_plain(found, SHAPES, kind)


@pytest.mark.parametrize("options", [{"gradient_checkpointing": True}, {"fast_kernels": False}], ids=str)
def test_with_other_ways_to_compute(options):
    found = update(SHAPES, BUDGET, **options)
    assert found.tokens == PASSES
    assert_plain(found, SHAPES)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_sharder_that_cannot_interleave_repeats_only_the_prompts_forward_pass(monkeypatch, checkpointing):
    monkeypatch.setattr(Replicated, "interleaves_passes", False)
    found = update(SHAPES, BUDGET, gradient_checkpointing=checkpointing)
    assert found.tokens == [29, 9, 10, 10, 29, 8]
    assert found.reference_tokens == PASSES
    assert_plain(found, SHAPES)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_the_gpus_kernel_attends_to_kept_keys(as_on_a_gpu, kind):
    kept = update(SHAPES, BUDGET, kind, bf16=True)
    assert kept.tokens == PASSES
    assert plain.relative_error(kept.change, update(SHAPES, 999, kind, bf16=True).change) < 0.03


@pytest.mark.parametrize("name", ["grpo", "lora", "ppo", "distill", "padded teacher"])
def test_an_algorithms_update_does_not_depend_on_the_split(run, saved_model, monkeypatch, name):
    algorithm = {
        "grpo": GRPO(num_generations=6, beta=0.1, num_iterations=2, entropy_coef=0.1),
        "lora": GRPO(num_generations=6, beta=0.1),
        "ppo": PPO(num_generations=6),
        "distill": Distill(num_generations=6, teacher_model_name_or_path=str(saved_model("qwen2"))),
        "padded teacher": Distill(num_generations=6, teacher_model_name_or_path=str(saved_model("bloom"))),
    }[name]
    settings = {"dataset": tiny.QUESTIONS[3:], "max_completion_length": 8, "max_steps": 2, "learning_rate": 0.01}
    if name == "lora":  # the first layer's keys then need no gradient
        settings |= {"lora_target_modules": ["v_proj", "down_proj"]}
    whole = run(algorithm, max_tokens_per_microbatch=999, **settings)

    prompt_passes = []
    prompt_pass = LogProbPath.prompt_pass
    monkeypatch.setattr(LogProbPath, "prompt_pass", lambda *given: prompt_passes.append(1) or prompt_pass(*given))
    split = run(algorithm, max_tokens_per_microbatch=20, **settings)
    assert prompt_passes
    torch.testing.assert_close(split.weights, whole.weights, rtol=0, atol=1e-5)
    for found, expected in zip(split.metrics, whole.metrics, strict=True):
        assert plain.without_timings(found) == pytest.approx(plain.without_timings(expected), rel=1e-3, abs=1e-4)


def test_a_backward_pass_that_would_come_too_late_for_the_prompt_is_refused():
    with Ranks(use_cpu=True) as ranks, make_sharder(SharderOptions(), ranks) as sharder:
        sharder.load_policy(tiny.make_model())
        with choose_logprob_path(sharder.policy, 64) as path:
            microbatches = make_microbatches(tiny.random_groups(SHAPES), sharder, path, BUDGET, keep_prompts=True)
            losses = [microbatch.score(sharder.policy).logps.sum() for microbatch in microbatches]
            with pytest.raises(UserError, match="before you score the next"):
                sharder.backward(losses[0])


def test_a_step_without_the_prompts_backward_pass_is_refused():
    with Ranks(use_cpu=True) as ranks, make_sharder(SharderOptions(), ranks) as sharder:
        sharder.load_policy(tiny.make_model())
        with choose_logprob_path(sharder.policy, 64) as path:
            for microbatch in make_microbatches(tiny.random_groups(SHAPES), sharder, path, BUDGET, keep_prompts=True):
                if microbatch.groups:
                    sharder.backward(microbatch.score(sharder.policy).logps.sum())
        with pytest.raises(UserError, match="also for one without groups"):
            sharder.step(1.0)
        assert torch.equal(plain.weights(sharder.policy.lm), plain.weights(tiny.make_model()))


def test_a_model_that_runs_a_layer_twice_does_not_keep_prompts(caplog):
    caplog.set_level("INFO")
    model = tiny.make_model()
    model.model.layers[1] = model.model.layers[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(path_selection, "PACKED_MODEL_TYPES", frozenset())
        with choose_logprob_path(tiny.prepared(tiny.make_model()), 64, "packed") as path:
            assert path.keeps_prompts
        with choose_logprob_path(tiny.prepared(model), 64, "packed") as path:
            assert not path.keeps_prompts
    assert "computes its prompt in each micro-batch" in caplog.text


def schedule(shapes, budget):
    ranks = SimpleNamespace(device=torch.device("cuda"))
    sharder = SimpleNamespace(ranks=ranks, lockstep=False)
    path = LogProbPath("packed", None, keeps_prompts=True)
    groups = tiny.random_groups(shapes)
    return groups, PassScheduler(sharder=sharder, path=path, budget=budget, whole_groups=False).schedule(groups, True)


def test_a_prompt_that_costs_less_than_a_pass_is_repeated():
    _, batches = schedule([(10, (500,) * 4)], 1024)
    assert [batch.kept_prompt for batch in batches] == [None, None]


@given(
    shapes=st.lists(st.tuples(st.integers(1, 60), st.lists(st.integers(1, 20), min_size=1, max_size=8)), max_size=6),
    budget=st.integers(1, 120),
)
def test_each_completion_is_scheduled_once_and_each_kept_prompt_ends_before_the_next(shapes, budget):
    groups, batches = schedule(shapes, budget)
    scheduled = [completion for batch in batches for completion in completions_of(batch.groups)]
    assert sorted(map(id, scheduled)) == sorted(map(id, completions_of(groups)))
    open_prompt = None
    for batch in batches:
        assert open_prompt in (None, batch.kept_prompt)
        open_prompt = None if batch.ends_prompt else batch.kept_prompt
    assert open_prompt is None
