"""The built-in Rollout on episodes: its turns are those of `generate`, and it computes no token twice."""

from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from rollout import EpisodeEnd, Request, Rollout, Sampling, StopStrings, common_prefix_length
from rollout.engines.torch import decoder_selection, episode_slots, extend_attention
from rollout.engines.torch.decoders import ModelCacheDecoder, UncachedDecoder
from rollout.engines.torch.shared_prompt_decoder import SharedPromptDecoder
from rollout.engines.torch.torch_rollout import TorchRollout
from rollout.logprobs.path_selection import choose_logprob_path
from rollout.scripted_turns import EPISODE_TOKENS, ScriptedTurns
from rollout.turns import context_of
from sharding import Ranks, SharderOptions, make_sharder
from tests import plain, tiny
from tests.sharding.layouts import SPLIT, deepspeed_json

REQUESTS = [
    Request(list(range(200, 212)), [1, 2, None, 3, 4], EPISODE_TOKENS),
    Request([7], [5, 6, 7], EPISODE_TOKENS),
    Request([8, 9, 10], [8, 9], EPISODE_TOKENS),
]
PENALTY = Sampling(repetition_penalty=2.0, top_p=0.9)


@contextmanager
def started(model, use_cpu=True, bf16=False, **options):
    policy = tiny.prepared(model, use_cpu, bf16=bf16)
    with choose_logprob_path(policy, 64):
        yield TorchRollout(tiny.setup_of(policy, **options))


def serve(rollout, queue, sampling=PENALTY):
    """Returns the number of tokens in each forward pass."""
    assert rollout.turn_decoding  # its checks make passes too
    passes = []
    with rollout.model.lm.get_input_embeddings().register_forward_pre_hook(lambda _, x: passes.append(x[0].numel())):
        rollout.generate_turns(queue, sampling)
    assert queue.is_done
    return passes


def assert_same_as_generate(rollout, queue, sampling=PENALTY):
    requests = [Request(context_of(turn, queue), [turn.seed], turn.max_tokens) for turn, _ in queue.sampled]
    for (_, found), [expected] in zip(queue.sampled, rollout.generate(requests, sampling), strict=True):
        assert (found.ids, found.finished) == (expected.ids, expected.finished)


def assert_plain_logps(model, queue, within=1e-4):
    assert len(queue.sampled) > 2 * len(queue.requests)
    for turn, completion in queue.sampled:
        expected = plain.logps(model, context_of(turn, queue), completion.ids).tolist()
        assert completion.sampling_logps == pytest.approx(expected, abs=within)


def fewest_tokens(queue):
    """Each prompt once, and of each turn what its episode's earlier turns have not computed."""
    total = sum(len(request.prompt_ids) for request in queue.requests)
    computed = {}
    for turn, completion in queue.sampled:
        known = common_prefix_length(computed.get(turn.episode, []), turn.history[:-1])
        computed[turn.episode] = turn.history + completion.ids[:-1]
        total += len(computed[turn.episode]) - known
    return total


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2", "gpt2"])
def test_turns_are_those_of_generate_and_no_token_is_computed_twice(kind):
    queue = ScriptedTurns(REQUESTS)
    with started(tiny.make_model(kind)) as rollout:
        passes = serve(rollout, queue)
        assert rollout.turn_decoding.decoder_class is SharedPromptDecoder
        assert_same_as_generate(rollout, queue)
    assert_plain_logps(tiny.make_model(kind, attention="eager"), queue)
    assert sum(passes) == fewest_tokens(queue)


@pytest.mark.parametrize("kind", ["bloom", "lfm2", "gpt_oss", "mamba"])
def test_the_models_own_cache_gives_the_same(kind):
    queue = ScriptedTurns(REQUESTS[:2])
    with started(tiny.make_model(kind)) as rollout:
        serve(rollout, queue)
        assert rollout.turn_decoding.decoder_class is ModelCacheDecoder
        assert rollout.turn_decoding.keeps_episodes or kind == "mamba"
        assert_same_as_generate(rollout, queue)
    assert_plain_logps(tiny.make_model(kind, attention="eager"), queue)


def test_the_models_own_cache_is_kept_between_turns():
    queue = ScriptedTurns([replace(REQUESTS[0], seeds=[1, 2])])  # of which none is cut
    with started(tiny.make_model("lfm2")) as rollout:
        assert sum(serve(rollout, queue)) == fewest_tokens(queue)


def test_a_cache_is_not_kept_across_longropes_threshold():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    options = {"rope_parameters": rope | {"original_max_position_embeddings": 20}}
    queue = ScriptedTurns(REQUESTS[:1])
    with started(tiny.make_model(**options)) as rollout:
        serve(rollout, queue)
        assert rollout.turn_decoding.decoder_class is ModelCacheDecoder
        assert_same_as_generate(rollout, queue)


def test_without_any_cache():
    queue = ScriptedTurns(REQUESTS[1:])
    with started(tiny.make_model(), max_sequences_in_flight=2) as rollout:
        rollout.decoding = decoder_selection.DecoderConfig(UncachedDecoder)
        serve(rollout, queue)
    assert_plain_logps(tiny.make_model(), queue)


def test_a_decoder_that_cannot_extend_its_cache_is_not_asked_to(monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr(extend_attention, "_mask", lambda *_, **__: None)
    monkeypatch.setattr(ModelCacheDecoder, "resume", lambda self, _, prompt: self.prefill({0: prompt[1:]}))
    queue = ScriptedTurns(REQUESTS[1:])
    with started(tiny.make_model()) as rollout:
        serve(rollout, queue)
    assert "without continuous batching" in caplog.text
    assert "computes its episode again" in caplog.text
    assert_plain_logps(tiny.make_model(), queue)


@pytest.mark.parametrize(("limit", "extensions"), [(2048, 2), (1, 8)])
def test_replies_that_arrive_together_share_a_forward_pass(limit, extensions, monkeypatch):
    sizes = []
    queue = ScriptedTurns([replace(REQUESTS[0], seeds=[1, 2, 3, 4])], delays=[0])
    with started(tiny.make_model(), end_tokens=(), max_tokens_per_microbatch=limit) as rollout:
        assert rollout.turn_decoding
        extend = SharedPromptDecoder.extend
        monkeypatch.setattr(SharedPromptDecoder, "extend", lambda *x: sizes.append(len(x[1])) or extend(*x))
        serve(rollout, queue)
    assert sizes == [1] + [8 // extensions] * extensions  # the first is one episode's opening


def test_a_slow_environment_delays_only_its_own_episode():
    queue = ScriptedTurns(REQUESTS, delays=[500] + [0] * 9)
    with started(tiny.make_model()) as rollout:
        serve(rollout, queue)
    episodes = [turn.episode for turn, _ in queue.sampled]
    assert episodes[-2:] == [0, 0]


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("patience", [0, 1000])
def test_more_episodes_than_slots(monkeypatch, rows, patience):
    """With patience they take turns. Without it, those whose environments are slow give up their slots."""
    monkeypatch.setattr(episode_slots, "PATIENCE_STEPS", patience)
    queue = ScriptedTurns(REQUESTS, delays=[20, 3, 9])
    with started(tiny.make_model(), max_sequences_in_flight=rows) as rollout:
        passes = serve(rollout, queue)
    assert_plain_logps(tiny.make_model(), queue)
    assert (sum(passes) == fewest_tokens(queue)) == bool(patience)


class InLockstep(ScriptedTurns):
    """No reply comes before all turns have been submitted."""

    def take(self, wait=0.0):
        assert self._takes < 1000
        if self._taken:
            self._takes += 1
            return []
        return super().take(wait)


def test_episodes_in_lockstep_do_not_deadlock_on_slots_for_episodes_or_prompts(monkeypatch):
    monkeypatch.setattr(episode_slots, "PATIENCE_STEPS", 0)
    # Only 16 of these prompts fit in the cache.
    requests = [REQUESTS[0], *(Request([20 + index, 5], [index], EPISODE_TOKENS) for index in range(24))]
    queue = InLockstep(requests, delays=[0])
    with started(tiny.make_model(), max_sequences_in_flight=20) as rollout:
        serve(rollout, queue)
    assert_plain_logps(tiny.make_model(), queue)


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_a_turn_ends_at_a_stop_string(kind):
    stop_strings = StopStrings(list("aeiost0123"), tiny.make_tokenizer())
    queue = ScriptedTurns(REQUESTS)
    with started(tiny.make_model(kind), end_tokens=()) as rollout:
        rollout.setup = replace(rollout.setup, stop_strings=stop_strings)
        serve(rollout, queue)
    lengths = [(len(completion.ids), stop_strings.length(completion.ids) or 6) for _, completion in queue.sampled]
    assert len(set(lengths)) > 2
    assert all(found == expected for found, expected in lengths)
    assert_plain_logps(tiny.make_model(kind), queue)


def test_a_turn_that_would_overflow_its_slot_is_refused():
    with started(tiny.make_model()) as rollout, pytest.raises(ValueError, match="does not fit"):
        rollout.generate_turns(ScriptedTurns([replace(REQUESTS[0], max_tokens=8)]), Sampling())


@pytest.mark.parametrize("generate_turns", [TorchRollout.generate_turns, Rollout.generate_turns])
def test_a_signal_ends_the_wait_for_an_environment(generate_turns):
    class Hanging(ScriptedTurns):
        def take(self, wait=0.0):
            assert not ranks.signals.received
            ranks.signals.received = bool(wait)
            return super().take(wait)

    queue = Hanging(REQUESTS, delays=[10**6])
    with started(tiny.make_model()) as rollout:
        ranks = rollout.setup.sharder.ranks = rollout.model.ranks
        ranks.signals = SimpleNamespace(received=False)
        generate_turns(rollout, queue, Sampling())
    assert ranks.signals.received
    assert len(queue.sampled) == 9


def test_a_rank_whose_episodes_could_not_start_samples_nothing():
    class Stillborn(ScriptedTurns):
        def take(self, wait=0.0):
            ends = [EpisodeEnd(episode) for episode in self._events]
            self._events = {}
            return ends

    with started(tiny.make_model()) as rollout:
        assert serve(rollout, Stillborn(REQUESTS)) == []
        assert serve(rollout, ScriptedTurns([])) == []


@pytest.mark.parametrize("sharding", SPLIT)
def test_ranks_in_lockstep_with_unequal_episodes_or_none(two_ranks, model_dir, tmp_path, sharding):
    deepspeed = deepspeed_json(tmp_path, 3) if sharding == "zero3" else None
    options = SharderOptions(sharding=sharding, deepspeed=deepspeed, gather_for_generation=False)

    def work():
        with Ranks() as ranks, closing(make_sharder(options, ranks)) as sharder:
            sharder.load_policy(str(model_dir))
            assert not sharder.policy.samples_alone
            with choose_logprob_path(sharder.policy, 64):
                rollout = TorchRollout(replace(tiny.setup_of(sharder.policy), sharder=sharder))
                shares = [[REQUESTS[1:2], REQUESTS[2:]], [[], REQUESTS[2:]], [REQUESTS[2:], []]]
                queues = [ScriptedTurns(share[ranks.rank], delays=[0, 2]) for share in shares]
                rollout.generate_turns(queues[0], Sampling())
                rollout.generate_turns(queues[1], Sampling())
                Rollout.generate_turns(rollout, queues[2], Sampling())
                return [queue for queue in queues if queue.requests]

    for queues in two_ranks(work):
        assert [queue.is_done for queue in queues] == [True, True]
        for queue in queues:
            assert_plain_logps(tiny.make_model(), queue)


def test_the_default_rounds_share_a_prompt_among_first_turns():
    calls = []
    queue = ScriptedTurns(REQUESTS[:1])
    with started(tiny.make_model()) as rollout:
        rollout.setup.sharder.ranks = rollout.model.ranks
        generate = rollout.generate
        rollout.generate = lambda requests, sampling: calls.append(requests) or generate(requests, sampling)
        Rollout.generate_turns(rollout, queue, PENALTY)
    assert [request.seeds for request in calls[0]] == [[1, None, 3, 4], [2]]
    assert Counter(turn.episode for turn, _ in queue.sampled) == {0: 3, 1: 3, 2: 3, 3: 3, 4: 1}
    assert_plain_logps(tiny.make_model(), queue)
