"""An algorithm, a reward or a callback with `state_dict` and `load_state_dict` resumes with its state."""

import json
import os
import random
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from algos import DPO, GRPO, Callback
from algos.outputs.checkpoints.state_codec import decode_state, encode_state
from rewards import RewardInput, Scorer
from sharding import UserError
from tests import tiny
from tests.checkpoints.tools import outcome, steps_kept, trained

SAMPLING = GRPO(num_generations=2, max_completion_length=5)
REWARD_FILE = """
import os
from collections import Counter


class Novelty:
    def __init__(self):
        self.seen = Counter()

    def __call__(self, completion_ids, completions):
        if "crash" in completions:
            os._exit(1)
        scores = []
        for ids in completion_ids:
            self.seen[ids[0] % 3] += 1
            scores.append(1 / self.seen[ids[0] % 3])
        return scores

    def state_dict(self):
        return self.seen

    def load_state_dict(self, state):
        self.seen = state


novelty = Novelty()
"""


@pytest.fixture
def novelty(tmp_path):
    (tmp_path / "novel.py").write_text(REWARD_FILE)
    return f"{tmp_path}/novel.py:novelty"


class Counting:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Patience(Counting, Callback):
    def __init__(self, limit):
        self.limit = limit

    def on_step(self, metrics):
        self.count += 1
        return self.count == self.limit


class Judge(Counting):
    fails_at = None

    def score(self, completion_ids, trainer_state):
        self.count += 1
        if trainer_state.global_step == self.fails_at:
            raise UserError("The judge is gone.")
        return [ids[0] % (self.count + 1) for ids in completion_ids]


@dataclass(kw_only=True)
class Annealed(Counting, DPO):
    def loss(self, batch):
        shares = super().loss(batch)
        return shares | {"loss": shares["loss"] / (1 + self.count)}

    def review_update(self, metrics):
        self.count += 1
        return {"updates": self.count}


def test_an_early_stop_leaves_a_checkpoint_with_the_algorithms_and_the_callbacks_states(model_dir, tmp_path):
    trained(Annealed(), model_dir, tmp_path / "whole", save_steps=0, callbacks=[Patience(9), Patience(4)])
    trained(Annealed(), model_dir, tmp_path / "broken", save_steps=0, callbacks=[Patience(2), Patience(4)])
    assert steps_kept(tmp_path / "broken") == [2]
    callbacks = [Patience(9), Patience(4)]
    rows = trained(
        Annealed(), model_dir, tmp_path / "broken", save_steps=0, callbacks=callbacks, resume_from_checkpoint=True
    ).metrics
    assert [row["updates"] for row in rows if "updates" in row] == [1, 2, 3, 4]
    assert [callback.count for callback in callbacks] == [4, 4]
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


def test_a_failed_step_is_not_in_a_rewards_saved_state(model_dir, tmp_path):
    trained(SAMPLING, model_dir, tmp_path / "whole", reward_funcs=[Judge().score])
    failing = Judge()
    failing.fails_at = 3
    with pytest.raises(UserError, match="The judge is gone"):
        trained(SAMPLING, model_dir, tmp_path / "broken", reward_funcs=[failing.score])
    assert steps_kept(tmp_path / "broken") == [2, 3]
    trained(SAMPLING, model_dir, tmp_path / "broken", reward_funcs=[Judge().score], resume_from_checkpoint=True)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


def test_each_worker_of_each_rank_gets_its_own_state_back(two_ranks, model_dir, tmp_path, novelty, caplog):
    settings = {"reward_funcs": [novelty], "reward_workers": 2, "max_steps": 4}
    start = {"resume_from_checkpoint": tmp_path / "whole/checkpoint-2"}
    two_ranks(lambda: trained(SAMPLING, model_dir, tmp_path / "whole", **settings).metrics)
    two_ranks(lambda: trained(SAMPLING, model_dir, tmp_path / "resumed", **settings | start).metrics)
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "whole")

    trained(SAMPLING, model_dir, tmp_path / "alone", **settings | start | {"reward_workers": 0})
    assert "The reward Novelty had 4 copies with different states, in ranks or workers, and now has 1" in caplog.text


def test_a_worker_that_crashes_comes_back_with_its_last_state(novelty):
    def row(text):
        return RewardInput("a", {}, [text], [[3]], "a row")

    with Scorer([novelty]) as scorer:
        scorer.score([row("fine")] * 10)
        assert scorer.states_of("Novelty") == [{0: 10}]
        assert scorer.score([row("crash")], max_failures=1).by_row[0][0].failed
        assert scorer.score([row("fine")]).by_row[0][0].reward < 1 / 10


def test_a_state_that_comes_or_goes_gets_a_warning(model_dir, tmp_path, caplog):
    trained(SAMPLING, model_dir, tmp_path, max_steps=2, callbacks=[Patience(9)])
    trained(SAMPLING, model_dir, tmp_path, max_steps=3, reward_funcs=[Judge().score], resume_from_checkpoint=True)
    assert "no state of the reward score, which starts afresh" in caplog.text
    assert "the state of the callback Patience, which this run lacks" in caplog.text


def test_a_new_callback_may_have_a_tensor_as_its_state(model_dir, tmp_path, caplog):
    callback = Patience(9)
    callback.state_dict = lambda: torch.zeros(3)
    trained(DPO(), model_dir, tmp_path, max_steps=2)
    trained(DPO(), model_dir, tmp_path, max_steps=3, callbacks=[callback], resume_from_checkpoint=True)
    assert "no state of the callback Patience" in caplog.text


def test_a_state_that_would_need_pickle_is_left_out_with_a_warning(model_dir, tmp_path, caplog):
    callback = Patience(9)
    callback.state_dict = lambda: {"count": [0, os.getcwd]}
    trained(DPO(), model_dir, tmp_path, max_steps=2, callbacks=[callback])
    assert caplog.text.count("callback Patience, as its state_dict()['count'][1] is a builtin") == 1

    callback = Patience(9)
    trained(DPO(), model_dir, tmp_path, max_steps=3, callbacks=[callback], resume_from_checkpoint=True)
    assert "no state of the callback Patience, which starts afresh" in caplog.text
    assert callback.count == 1


@pytest.mark.parametrize("value", [torch.eye(2).to_sparse(), torch.zeros(1, device="meta"), np.ma.zeros(2)])
def test_an_array_that_has_no_encoding_is_named(value):
    with pytest.raises(TypeError, match=r"state\['odd'\] is a"):
        encode_state({"odd": value})


class Steering(Counting, Callback):
    def __init__(self, judge, fails_at):
        self.judge = judge
        self.fails_at = fails_at

    def on_step(self, metrics):
        self.count += 1
        self.judge.count += random.randrange(9)
        if self.count == self.fails_at:
            raise UserError("The callback has failed.")


def steered(model, folder, fails_at=None, **settings):
    """The counts of a callback, and of the reward that it changes."""
    judge = Judge()
    callback = Steering(judge, fails_at)
    try:
        trained(SAMPLING, model, folder, max_steps=4, reward_funcs=[judge.score], callbacks=[callback], **settings)
    except UserError as error:
        return str(error)
    return callback.count, judge.count


@pytest.mark.parametrize("ranks", [1, 2])
def test_what_a_callback_has_done_is_saved_even_if_it_fails(two_ranks, model_dir, tmp_path, ranks):
    def compare():
        whole = steered(model_dir, tmp_path / "whole")
        resumed = steered(model_dir, tmp_path / "resumed", resume_from_checkpoint=tmp_path / "whole/checkpoint-2")
        assert "has failed" in steered(model_dir, tmp_path / "broken", fails_at=3)
        assert steered(model_dir, tmp_path / "broken", resume_from_checkpoint=True) == resumed == whole

    two_ranks(compare) if ranks == 2 else compare()
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "resumed") == outcome(tmp_path / "whole")


class Watching(Counting, Callback):
    def on_evaluate(self, metrics):
        self.count += 1


def test_an_evaluation_after_the_checkpoint_is_in_the_state_of_every_resume(model_dir, tmp_path):
    """A failure leaves a checkpoint of step 2 before its evaluation, and the run is resumed from that twice."""
    settings = {"max_steps": 3, "save_steps": 0}
    assert "has failed" in steered(model_dir, tmp_path, fails_at=2, save_steps=0)
    for _ in range(2):
        callback = Watching()
        rows = trained(SAMPLING, model_dir, tmp_path, callbacks=[callback], resume_from_checkpoint=True, **settings)
        assert callback.count == 2
        assert [row["step"] for row in rows.metrics if "eval_runtime" in row] == [0, 2, 3]


def test_a_torch_modules_weights_are_not_taken_for_a_state():
    class Head(torch.nn.Module):
        def forward(self, completions):
            return [0.0] * len(completions)

    with Scorer([Head()]) as scorer:
        assert scorer.stateful_copies == {}


def test_values_come_back_with_their_types():
    state = {
        "generator": random.Random(0).getstate(),
        "numpy": [np.random.default_rng(0).bit_generator.state, np.arange(6).reshape(2, 3).T, np.float64(0.1)],
        (1, "key"): [{2}, frozenset("a"), b"\xff", deque([1.5], maxlen=3), Counter("aab"), OrderedDict(a=None)],
        "defaults": [defaultdict(int, a=1), defaultdict(list, b=[2])],
        3: [torch.eye(2, dtype=torch.bfloat16).T, torch.tensor(1), float("inf"), 2**80, {"tensor": True}],
    }
    assert repr(decode_state(json.loads(json.dumps(encode_state(state))))) == repr(state)


def test_adaptive_entropy_resumes_and_starts_anew_in_each_run(model_dir, tmp_path):
    algorithm = replace(SAMPLING, use_adaptive_entropy=True, entropy_target=9, entropy_coef_delta=0.125)
    rows = trained(algorithm, model_dir, tmp_path / "whole", reward_funcs=[tiny.spread_reward], max_steps=4).metrics
    assert [row["entropy_coef"] for row in rows if "loss" in row] == [0.125, 0.25, 0.375, 0.5]
    trained(
        algorithm, model_dir, tmp_path / "resumed", max_steps=4, resume_from_checkpoint=tmp_path / "whole/checkpoint-2"
    )
    trained(algorithm, model_dir, tmp_path / "again", max_steps=4)
    assert outcome(tmp_path / "resumed") == outcome(tmp_path / "again") == outcome(tmp_path / "whole")
