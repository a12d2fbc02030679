"""Routing, and losing and regaining servers. A toy's sample shows which weights it has come from."""

import itertools
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from unittest.mock import patch

import pytest
import torch
import yaml

from algos import GRPO
from algos.config.command_line import parse
from rollout import Request, RolloutOptions, Sampling, make_rollout
from rollout.engines.servers import request_router, server_client, server_pool
from rollout.scripted_turns import EPISODE_TOKENS, ScriptedTurns
from sharding import Ranks, RunError, SharderOptions, UserError, make_sharder
from sharding.options import Lora
from tests import tiny
from tests.rollout.toy_servers import ROLLOUT, Refusal, Toy

REQUESTS = [Request([10 + index, 5], [3 * index, 3 * index + 1, None], EPISODE_TOKENS) for index in range(6)]
PATIENCE = 30  # seconds, after which a test is taken to hang


@contextmanager
def rollout_on(urls, model_dir, folder, lora=None, **flags):
    """With no pause before a retry, or before a look at a lost server."""
    with (
        patch.object(server_client, "RETRY_DELAYS", (0, 0)),
        patch.object(server_pool, "WATCH_SECONDS", 0.02),
        patch.object(request_router, "ROSTER_SECONDS", 0.01),
        Ranks(use_cpu=True) as ranks,
        closing(make_sharder(SharderOptions(lora=lora, seed=0), ranks)) as sharder,
    ):
        sharder.load_policy(str(model_dir))
        options = RolloutOptions(rollout=ROLLOUT, vllm_server_base_url=urls, **flags)
        with make_rollout(sharder, tiny.make_tokenizer(), 99, options=options, output_dir=folder) as rollout:
            yield rollout


@pytest.fixture
def toys():
    with Toy() as first, Toy() as second:
        yield first, second
        first.shutdown()
        second.shutdown()


@pytest.fixture
def start(toys, model_dir, tmp_path):
    with ExitStack() as cleanup:
        urls = [toy.url for toy in toys]
        yield lambda count=2, **flags: cleanup.enter_context(rollout_on(urls[:count], model_dir, tmp_path, **flags))


def samples(rollout):
    return [[sample.ids for sample in group] for group in rollout.generate(REQUESTS, Sampling())]


def turns(rollout):
    queue = ScriptedTurns(REQUESTS[:3])
    rollout.run(lambda: rollout.sample_turns(queue, Sampling()))
    return sorted((turn.episode, turn.history, completion.ids) for turn, completion in queue.sampled)


def groups_of(toy):
    return {request["prompt"][0] for request in toy.sampled}


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def at_request(toy, number, action, route=None):
    """Have `action` called before that request of the toy's, counted from now. The event tells whether it was."""
    numbers = itertools.count()
    has_happened = threading.Event()

    def before(found, body):
        if route in (None, found) and next(numbers) == number:
            has_happened.set()
            action()

    toy.before = before
    return has_happened


def kill(toy):
    return lambda: setattr(toy, "is_down", True)


def refuse(status, routes=("sample",)):
    def before(route, body):
        if route in routes:
            raise Refusal(status)

    return before


@pytest.mark.parametrize("sample", [samples, turns])
def test_a_group_stays_on_one_server_and_the_result_is_that_of_one(start, toys, sample):
    found = sample(start(max_sequences_in_flight=4))
    first, second = map(groups_of, toys)
    assert first
    assert second
    assert not first & second
    assert found == sample(start(count=1))


def test_groups_go_where_there_is_room_and_are_handed_over_as_they_end(start, toys):
    rollout = start(max_sequences_in_flight=3)
    others_have_ended = threading.Event()
    toys[0].before = lambda route, body: route != "sample" or others_have_ended.wait(PATIENCE)
    order = []

    def on_group(index, completions):
        order.append(index)
        if len(order) == 5:
            others_have_ended.set()

    rollout.run(lambda: rollout.sample_groups(REQUESTS, Sampling(), on_group))
    assert order[-1] == 0
    assert groups_of(toys[0]) == {10}


def test_the_weights_are_written_once_and_loaded_by_all_at_once(start, toys, tmp_path):
    both_are_loading = threading.Barrier(2, timeout=PATIENCE)
    folders = []
    for toy in toys:
        toy.before = lambda route, body: route == "load" and (folders.append(body["folder"]), both_are_loading.wait())
    rollout = start()
    samples(rollout)
    assert folders == [str(*tmp_path.iterdir())] * 2
    rollout.close()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("sample", [samples, turns])
def test_a_dead_servers_requests_move_and_it_serves_again_when_it_is_back(start, toys, caplog, sample):
    rollout = start()
    expected = sample(rollout)
    at_request(toys[1], 2, kill(toys[1]), "sample")
    assert sample(rollout) == expected
    rollout.weights_changed()
    assert sample(rollout) == expected

    toys[1].restart()
    at_request(toys[0], 2, kill(toys[0]), "sample")
    assert sample(rollout) == expected  # with no sync since its return
    rollout.close()
    assert [warning.split(" has gone")[0] for warning in warnings_in(caplog)] == [
        f"The toy server at {toy.url}" for toy in reversed(toys)
    ]


@pytest.mark.parametrize("lora", [None, Lora()], ids=["full", "lora"])
@pytest.mark.parametrize("count", [1, 2])
def test_a_restart_between_any_two_requests_changes_nothing(start, toys, count, lora):
    """Its connection breaks, so the retry is what reaches the new process."""
    rollout = start(count, lora=lora)
    request = [Request([7], [1], 5), Request([8], [2], 5)]
    expected = [sample.ids for [sample] in rollout.generate(request, Sampling())]

    def restart():
        toys[0].restart()
        raise Refusal(None)

    for number in itertools.count():
        has_restarted = at_request(toys[0], number, restart)
        rollout.weights_changed()
        assert [sample.ids for [sample] in rollout.generate(request, Sampling())] == expected
        if not has_restarted.is_set():
            break
        while len(rollout._rollout.pool.roster.live_versions()) < count:
            time.sleep(0.01)
    assert number >= 7


def test_no_turn_from_a_restarted_server_reaches_its_environment(start, toys):
    rollout = start()
    expected = turns(rollout)
    at_request(toys[0], 8, toys[0].restart, "sample")
    assert turns(rollout) == expected


def test_a_server_that_hangs_is_left_after_the_time_limit(start, toys, caplog):
    rollout = start(vllm_request_timeout=1.5)
    expected = samples(rollout)
    released = threading.Event()
    toys[1].before = lambda route, body: released.wait(PATIENCE)
    assert samples(rollout) == expected
    rollout.close()
    released.set()
    [warning] = warnings_in(caplog)
    assert "has not answered /sample in 1.5 s" in warning


def test_a_server_that_fails_every_sample_does_not_stop_the_run(start, toys):
    rollout = start(max_sequences_in_flight=3)
    expected = samples(rollout)
    toys[0].before = refuse(500)
    assert samples(rollout) == expected


@pytest.mark.parametrize("route", ["info", "label", "load", "flush"])
def test_a_server_that_dies_in_a_sync_is_dropped(start, toys, caplog, route):
    rollout = start()
    expected = samples(rollout)
    at_request(toys[0], 0, kill(toys[0]), route)
    rollout.weights_changed()
    assert samples(rollout) == expected
    assert len(warnings_in(caplog)) == 1


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [("dtype", "bfloat16", "computes in bfloat16"), ("version", "theirs", "another run uses it. Give")],
)
def test_a_server_that_is_back_but_unfit_gets_nothing(start, toys, caplog, attribute, value, message):
    rollout = start()
    expected = samples(rollout)
    toys[1].restart()
    setattr(toys[1], attribute, value)
    toys[1].sampled.clear()
    for _ in range(2):
        rollout.weights_changed()
        assert samples(rollout) == expected
    assert (toys[1].weights, toys[1].sampled) == ("base", [])
    assert sum(message in warning for warning in warnings_in(caplog)) == 1


def test_servers_that_differ_are_refused_at_the_start(start, toys):
    toys[1].dtype = "bfloat16"
    with pytest.raises(UserError, match=f"{toys[1].url} computes in bfloat16"):
        start()


@pytest.mark.parametrize("is_in_sync", [False, True])
def test_the_run_stops_when_none_is_left(start, toys, is_in_sync):
    rollout = start()
    samples(rollout)
    for toy in toys:
        toy.is_down = True
    if is_in_sync:
        rollout.weights_changed()
    with pytest.raises(RunError, match=f"None of the 2 servers is left.\n.*{toys[0].url} has gone.*\n.*{toys[1].url}"):
        samples(rollout)


@pytest.mark.parametrize(("status", "message"), [(400, "^The toy.*refused /sample"), (500, "lost its server 4 times")])
def test_a_request_that_no_server_takes_stops_the_run(start, toys, status, message):
    for toy in toys:
        toy.before = refuse(status)
    with pytest.raises(RunError, match=message):
        samples(start())


def test_close_ends_a_batch_in_the_background(start, toys):
    rollout = start()
    released = threading.Event()
    has_arrived = at_request(toys[0], 0, lambda: released.wait(PATIENCE), "sample")
    batch = rollout.run(lambda: rollout.sample_groups(REQUESTS, Sampling(), lambda *_: None), in_background=True)
    assert has_arrived.wait(PATIENCE)
    rollout.close()
    assert "was closed" in str(batch.exception(0))
    released.set()


def test_rank_0_brings_back_a_server_that_only_another_rank_has_lost(two_ranks, toys, model_dir, tmp_path):
    toy, url = toys[0], toys[0].url

    def work():
        with rollout_on(url, model_dir, tmp_path) as rollout:
            expected = samples(rollout)
            found = []
            requests = REQUESTS[:1] if torch.distributed.get_rank() else []
            rollout.run(lambda: rollout.sample_groups(requests, Sampling(), lambda _, group: found.extend(group)))
            return [sample.ids for sample in found], expected[0]

    has_restarted = at_request(toy, 3 * len(REQUESTS), toy.restart, "sample")
    _, (found, expected) = two_ranks(work)
    assert found == expected
    assert has_restarted.is_set()


URLS = ["http://127.0.0.1:1", "http://127.0.0.1:2"]


@pytest.mark.parametrize(
    "flags", [["--vllm_server_base_url", *URLS], ["--server-urls", *URLS], ["--server_urls", ",".join(URLS)], []]
)
def test_several_urls_come_from_the_command_line_or_a_file(tmp_path, flags):
    config = {"model": "m", "dataset": "d", "server_urls": "http://127.0.0.1:3" if flags else URLS}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    values = parse(GRPO, [*flags, "--config", str(tmp_path / "run.yaml")])
    options = RolloutOptions.from_flags(values)
    assert options.server_urls == URLS
    assert isinstance(options.vllm_server_base_url, str)
