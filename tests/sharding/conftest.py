import pytest

from tests.sharding.layouts import Outcome, job

LAYOUT_FLAGS = {"sharding", "shard_group_size", "cpu_offload", "reshard_after_forward", "deepspeed"}


@pytest.fixture(scope="session")
def on_ranks(tmp_path_factory, model_dir, two_ranks):
    def on_ranks(algorithm, pool=two_ranks, **settings):
        folder = tmp_path_factory.mktemp("run") / "out"
        return Outcome(folder, pool(job(algorithm, model_dir, folder, **settings)))

    return on_ranks


@pytest.fixture(scope="session")
def alone(on_ranks):
    """The same run in this process. It is kept, as many layouts are compared with it."""
    kept = {}

    def alone(algorithm, **settings):
        settings = {name: value for name, value in settings.items() if name not in LAYOUT_FLAGS}
        if (key := repr((algorithm, settings))) not in kept:
            kept[key] = on_ranks(algorithm, pool=lambda work: [work()], **settings), settings  # so no address recurs
        return kept[key][0]

    return alone


@pytest.fixture(scope="session")
def same_as_alone(on_ranks, alone, two_ranks):
    def same_as_alone(algorithm, pool=two_ranks, within=1e-5, **settings):
        expected, found = alone(algorithm, **settings), on_ranks(algorithm, pool, **settings)
        found.assert_same(expected, within)
        return found

    return same_as_alone
