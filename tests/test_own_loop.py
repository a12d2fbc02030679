"""examples/own_loop.py: the stack trains without the library's loop, and gives one result on every layout."""

import copy
from contextlib import closing
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from examples import own_loop
from rollout import Encoder, EnvironmentOptions, Environments, EpisodeRunner, Group, Sampling, make_rollout
from sharding import Ranks, SharderOptions, make_sharder
from tests import plain, tiny
from tests.agents.replay import Chatter
from tests.sharding.layouts import watched

STEPS = 3
LEARNING_RATE = 1e-3
BETA = 0.5


def job(model_dir, folder, sharding):
    """Returns what the rank holds at the end, and each step's samples and gradient norm."""

    def work():
        steps = []
        collect = own_loop.collect

        def record(*arguments):
            groups = collect(*arguments)
            steps.append([(group.prompt_ids, [(c.ids, c.advantage) for c in group.completions]) for group in groups])
            return groups

        with watched() as held, patch.object(own_loop, "collect", record), patch("builtins.print") as printed:
            own_loop.main(str(model_dir), folder, sharding, STEPS, LEARNING_RATE, BETA)
        lines = [call.args[0] for call in printed.call_args_list if str(call.args[0]).startswith("Step")]
        return held, steps, [float(line.split()[-1]) for line in lines]

    return work


def in_plain_torch(steps):
    """The weights and the gradient norms after the example's updates on the samples of `steps`."""
    model = tiny.make_model()
    reference = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0)
    norms = []
    for groups in steps:
        token_losses = []
        for prompt, samples in groups:
            for ids, advantage in samples:
                logps = plain.logps(model, prompt, ids)
                penalty = (logps - plain.logps(reference, prompt, ids)) ** 2 / 2
                token_losses.append(-advantage * logps + BETA * penalty)
        optimizer.zero_grad()
        torch.cat(token_losses).mean().backward()
        norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)))
        optimizer.step()
    return model, norms


@pytest.fixture(scope="module")
def samples_in_one_process(model_dir, tmp_path_factory):
    _, steps, _ = job(model_dir, tmp_path_factory.mktemp("alone"), "none")()
    return steps


@pytest.mark.parametrize(("sharding", "share"), [("none", 1), ("fsdp2", 0.5), ("zero3", 0.5)])
def test_the_loop_makes_plain_torchs_updates(sharding, share, model_dir, tmp_path, two_ranks, samples_in_one_process):
    work = job(model_dir, tmp_path, sharding)
    outcomes = [work()] if sharding == "none" else two_ranks(work)
    expected, expected_norms = in_plain_torch(samples_in_one_process)

    for held, steps, norms in outcomes:
        assert held["policy"] == pytest.approx(share, abs=0.1)
        assert held["reference"] == pytest.approx(share, abs=0.1)
        assert steps == samples_in_one_process
        assert norms == pytest.approx(expected_norms, abs=1e-3)
    saved = load_file(tmp_path / "model.safetensors")
    found = torch.cat([saved[name].flatten() for name, _ in expected.named_parameters()])
    start = plain.weights(tiny.make_model())
    assert plain.relative_error(found - start, plain.weights(expected) - start) < 1e-3


def test_an_own_loop_gets_all_ranks_episodes_and_its_own_environments(two_ranks, model_dir, tokenizer):
    def play():
        options = EnvironmentOptions(environment=Chatter, max_turns=2, max_turn_length=4)
        rows = [Group([1], prompt="Count.", columns={"answer": answer}) for answer in (3, 5)]
        limits = {"max_prompt_length": 64, "max_completion_length": 60, "context_length": 128}
        with Ranks(use_cpu=True) as ranks, make_sharder(SharderOptions(), ranks) as sharder:
            sharder.load_policy(str(model_dir))
            with closing(Environments(options)) as environments, make_rollout(sharder, tokenizer, 128) as rollout:
                runner = EpisodeRunner(environments, Encoder(tokenizer), ranks, **limits)
                groups = runner.run(rows, [[1, 2], [3, 4]], rollout, Sampling())
                ids = [[episode.ids for episode in group.completions] for group in groups]
                is_here = [runner.instance_of(group.completions[0]) is not None for group in groups]
                return ids, [runner.rank_of(group) for group in groups], is_here

    ids, _, _ = play()
    assert two_ranks(play) == [(ids, [0, 1], [True, False]), (ids, [0, 1], [False, True])]
