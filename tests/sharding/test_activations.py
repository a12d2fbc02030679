"""Offloading and MLP tiling change no update, and lower the peak as the memory estimate assumes."""

import copy
import gc
import logging
import weakref
from contextlib import closing, contextmanager
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

from algos import DPO, PPO
from sharding import UserError
from sharding.activations import activation_limits, copy_stream, mlp_tiling
from sharding.activations.activation_offloading import offload_activations
from sharding.backends.registry import make_sharder
from sharding.backends.replicated import Replicated
from sharding.distributed.ranks import Ranks
from sharding.options import Lora, SharderOptions
from tests import gpu_stand_ins, plain, tiny
from tests.sharding.layouts import deepspeed_json

TILE = 16
OFFLOADING = {"activation_offloading": True}
CHECKPOINTING = {"gradient_checkpointing": True}
LORA = {"lora": Lora(r=4, settings={"init_lora_weights": False})}


def shrink(monkeypatch, tile=TILE):
    """Tiles and pages so small that a tiny model has several, and copies that are made as late as on a GPU."""
    monkeypatch.setattr(activation_limits, "MLP_TILE_VALUES", 0)
    monkeypatch.setattr(activation_limits, "MIN_MLP_TILE_TOKENS", tile)
    monkeypatch.setattr(copy_stream, "PAGE_BYTES", 3000)
    gpu_stand_ins.install_side_stream(monkeypatch)


@pytest.fixture
def small(monkeypatch):
    shrink(monkeypatch)


def random_ids(length, rows=1):
    return torch.randint(3, tiny.VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(length))


def loss_of(lm, ids):
    return lm(input_ids=ids, use_cache=False).logits.float().log_softmax(-1).gather(-1, ids[..., None]).mean()


def hidden_sum(lm, ids):
    """A loss without the head, whose logits would hide the layers' memory."""
    return lm.model(input_ids=ids, use_cache=False).last_hidden_state.sum()


def gradient_of(policy, ids):
    return plain.gradient(policy.module, policy.run(partial(loss_of, ids=ids)))


@contextmanager
def recorded_transfers(monkeypatch):
    """The bytes of each transfer that copies anything, negative if it goes to the host."""
    transfers, pages = [], weakref.WeakValueDictionary()
    start, host_page = copy_stream.CopyStream.start, copy_stream.host_page

    def noted_page(like):
        page = host_page(like)
        pages[id(page)] = page
        return page

    def noted_start(self, copies):
        if copies:
            transfers.append(sum(-len(to) if id(to) in pages else len(to) for to, _ in copies))
        return start(self, copies)

    with monkeypatch.context() as patch:
        patch.setattr(copy_stream, "host_page", noted_page)
        patch.setattr(copy_stream.CopyStream, "start", noted_start)
        yield transfers


def peak_of(work):
    gc.collect()
    with profile(profile_memory=True) as profiler:
        work()
    return plain.peak_bytes(profiler)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", CHECKPOINTING),
        ("llama", OFFLOADING),  # with selective checkpointing
        ("llama", OFFLOADING | {"fast_kernels": False}),
        ("llama", OFFLOADING | CHECKPOINTING),
        ("llama", OFFLOADING | LORA),
        ("llama", OFFLOADING | CHECKPOINTING | LORA),
        ("cohere", OFFLOADING | CHECKPOINTING | {"lora": Lora(4, 8, ["q_proj"], {"init_lora_weights": False})}),
        ("gemma2", OFFLOADING | CHECKPOINTING),  # a norm follows its MLP
        ("phi3", OFFLOADING | CHECKPOINTING),
        ("qwen3_moe", OFFLOADING),
        ("gpt2", OFFLOADING),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_the_gradient_is_plain_torchs(small, kind, options):
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 2} if kind == "gemma2" else {}
    make_model = partial(tiny.make_model, kind, attention="eager", num_hidden_layers=4, **layers)
    ids = random_ids(25, rows=2)
    sharder = make_sharder(SharderOptions(**options), Ranks(use_cpu=True))
    with closing(sharder):
        sharder.load_policy(make_model())
        found = gradient_of(sharder.policy, ids)
    model = sharder.policy.module
    assert not any("forward" in vars(module) for module in model.modules())
    assert plain.relative_error(found, plain.gradient(model, loss_of(model, ids))) < 1e-5


@pytest.mark.parametrize("options", [{}, CHECKPOINTING], ids=["saved", "recomputed"])
def test_bf16_tiles_cast_their_weights_again(small, options):
    ids = random_ids(50)
    expected = gradient_of(tiny.prepared(tiny.make_model(num_hidden_layers=4), bf16=True), ids)
    found = gradient_of(tiny.prepared(tiny.make_model(num_hidden_layers=4), bf16=True, **OFFLOADING | options), ids)
    assert plain.relative_error(found, expected) < 0.01


@pytest.mark.skipif(not find_spec("bitsandbytes"), reason="no bitsandbytes")
def test_4bit_layers(small, saved_model):
    folder = str(saved_model(intermediate_size=64, num_hidden_layers=3))

    def gradient(**options):
        policy = tiny.prepared(folder, load_in_4bit=True, **LORA, **options)
        policy.run(partial(loss_of, ids=random_ids(50))).backward()
        return torch.cat([weight.grad.flatten() for weight in policy.module.parameters() if weight.requires_grad])

    assert plain.relative_error(gradient(**OFFLOADING, **CHECKPOINTING), gradient()) < 1e-5


@pytest.mark.parametrize("options", [{}, CHECKPOINTING], ids=["saved", "recomputed"])
@pytest.mark.parametrize("order", ["ABab", "ABba", "ABbCca", "ABCbac", "ABbCa"])
def test_graphs_that_are_alive_at_once(small, order, options):
    """A capital is a forward pass, and its small letter the backward pass. One graph is dropped without any."""
    model = tiny.make_model(num_hidden_layers=4)
    truth = copy.deepcopy(model)
    policy = tiny.prepared(model, **OFFLOADING | options)
    inputs = {"a": random_ids(40), "b": random_ids(12), "c": random_ids(20)}
    losses = {}
    for letter in order:
        if letter.isupper():
            losses[letter.lower()] = policy.run(partial(loss_of, ids=inputs[letter.lower()]))
        else:
            losses.pop(letter).backward()
    found = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    expected = plain.gradient(truth, sum(loss_of(truth, inputs[letter]) for letter in order if letter.islower()))
    assert plain.relative_error(found, expected) < 1e-5


def test_a_graph_can_be_retained(small):
    model = tiny.make_model(num_hidden_layers=4)
    policy = tiny.prepared(model, fast_kernels=False, **OFFLOADING, **CHECKPOINTING)
    loss = policy.run(partial(loss_of, ids=random_ids(40)))
    first = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, list(model.parameters())), first)


def test_each_layers_input_leaves_once_and_returns_a_layer_ahead(small, monkeypatch):
    policy = tiny.prepared(tiny.make_model(num_hidden_layers=5), **OFFLOADING, **CHECKPOINTING)
    size = 40 * 32 * 4
    with recorded_transfers(monkeypatch) as events:
        loss = policy.run(partial(hidden_sum, ids=random_ids(40)))
        assert events == [-size] * 4
        events.clear()
        for index, layer in enumerate(policy.lm.model.layers):
            layer.mlp.down_proj.weight.register_hook(lambda _, index=index: events.append(f"in {index}"))
        loss.backward()
    # The last two have not left. The input of each other layer is asked for while the layer after it runs.
    assert events == ["in 4", size, "in 3", size, "in 2", size, "in 1", "in 0"]


@pytest.mark.parametrize("options", [{}, {"bf16": True}, LORA], ids=["float32", "bf16", "lora"])
def test_no_weight_is_copied_and_no_tensor_twice(monkeypatch, options):
    policy = tiny.prepared(tiny.make_model(num_hidden_layers=4), fast_kernels=False, **OFFLOADING | options)
    host_page, copied = copy_stream.host_page, []
    monkeypatch.setattr(copy_stream, "host_page", lambda like: copied.append(like) or host_page(like))
    policy.run(partial(hidden_sum, ids=random_ids(67))).backward()
    assert len(copied) > 20
    assert all(len(source) % 67 == 0 for source in copied)  # as no weight's size is
    assert len({source.data_ptr() for source in copied}) == len(copied)


@pytest.mark.parametrize("options", [{}, {"fast_kernels": False}, CHECKPOINTING], ids=["selective", "all", "inputs"])
def test_the_device_holds_two_layers_however_deep_the_model_and_many_the_graphs(monkeypatch, options):
    gpu_stand_ins.install_side_stream(monkeypatch)
    ids = random_ids(200)

    def peak(layers, offloading):
        policy = tiny.prepared(tiny.make_model(num_hidden_layers=layers), activation_offloading=offloading, **options)

        def two_graphs():
            dormant = policy.run(partial(hidden_sum, ids=ids))
            policy.run(partial(hidden_sum, ids=ids)).backward()
            dormant.backward()

        two_graphs()  # so that the gradients exist
        return peak_of(two_graphs)

    shallow = peak(3, True)
    random_states = 6 * torch.get_rng_state().nbytes  # each further checkpoint keeps one, on the host
    assert peak(6, True) - shallow <= random_states + 1000
    assert peak(6, False) > 1.2 * shallow


def test_a_dropped_graph_frees_its_pages_at_once(small, monkeypatch):
    policy = tiny.prepared(tiny.make_model(num_hidden_layers=4), **OFFLOADING)
    host_page, pages = copy_stream.host_page, []

    def noted_page(like):
        page = host_page(like)
        pages.append(weakref.ref(page))
        return page

    monkeypatch.setattr(copy_stream, "host_page", noted_page)
    gc.disable()
    try:
        loss = policy.run(partial(hidden_sum, ids=random_ids(40)))
        assert any(page() is not None for page in pages)
        del loss
        assert all(page() is None for page in pages)
    finally:
        gc.enable()


def test_on_a_cpu_the_log_says_that_nothing_is_saved(caplog):
    with caplog.at_level(logging.WARNING, "policy_zoo"):
        tiny.prepared(tiny.make_model(), **OFFLOADING)
    assert "--activation_offloading saves no memory on a CPU" in caplog.text


def test_a_model_without_layers_is_refused():
    model = tiny.make_model(num_hidden_layers=0)
    with pytest.raises(UserError, match="names no layers, which --activation_offloading needs"):
        offload_activations(model, torch.device("cpu"))


@pytest.mark.parametrize(
    ("options", "gradients", "length", "tiles"),
    [
        ({}, False, TILE, [TILE]),
        ({}, False, 2 * TILE + 1, [11, 11, 11]),
        ({}, True, 40, [40]),  # tiles would have to be recomputed
        (CHECKPOINTING, True, 40, [14, 14, 12]),
        (OFFLOADING, True, 40, [14, 14, 12]),
    ],
)
def test_when_the_mlp_is_tiled(small, options, gradients, length, tiles):
    policy = tiny.prepared(tiny.make_model(), **options)
    seen = []
    policy.lm.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, up: seen.append(up.shape[-2]))
    with torch.set_grad_enabled(gradients):
        found = policy.run(partial(loss_of, ids=random_ids(length)))
    assert seen == tiles
    torch.testing.assert_close(found, loss_of(tiny.make_model(), random_ids(length)))


def test_a_sharder_that_reduces_gradients_as_they_come_keeps_its_layers_compiled(small, monkeypatch):
    compiled_calls, seen = [], []
    monkeypatch.setattr(torch, "compile", lambda code, **_: lambda *a, **k: compiled_calls.append(1) or code(*a, **k))
    monkeypatch.setattr(Replicated, "lockstep", True)
    policy = tiny.prepared(tiny.make_model(), torch_compile=True, **CHECKPOINTING)
    policy.lm.model.layers[0].mlp.up_proj.register_forward_hook(lambda _, __, up: seen.append(up.shape[-2]))
    policy.run(partial(loss_of, ids=random_ids(40)))
    assert (seen, len(compiled_calls)) == ([40], 2)


def test_an_mlp_with_hooks_inside_is_not_tiled(small):
    model, seen = tiny.make_model(), []
    model.model.layers[0].mlp.up_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[-2]))
    with torch.no_grad():
        tiny.prepared(model).run(partial(loss_of, ids=random_ids(40)))
    assert seen == [40]


def test_tiles_add_no_matmul_to_gradient_checkpointing(monkeypatch):
    def flop(tile):
        shrink(monkeypatch, tile)
        policy = tiny.prepared(tiny.make_model(), **CHECKPOINTING)
        with FlopCounterMode(display=False) as counter:
            policy.run(partial(hidden_sum, ids=random_ids(64))).backward()
        return counter.get_total_flops()

    assert flop(TILE) == flop(64) > 0


@pytest.mark.parametrize("gradients", [True, False], ids=["policy", "frozen"])
def test_only_one_tiles_intermediate_values_are_alive(monkeypatch, gradients):
    width, length, tile = 1024, 1024, 128

    def peak(tile):
        shrink(monkeypatch, tile)
        policy = tiny.prepared(tiny.make_model(intermediate_size=width), **CHECKPOINTING)

        def work():
            with torch.set_grad_enabled(gradients):
                loss = policy.run(partial(hidden_sum, ids=random_ids(length)))
            if gradients:
                loss.backward()

        work()
        return peak_of(work)

    tensors = 6 if gradients else 3  # of the intermediate size
    assert peak(length) - peak(tile) == pytest.approx(tensors * 4 * width * (length - tile), rel=0.1)


def test_a_deep_copy_tiles_with_its_own_weights(small):
    copied = copy.deepcopy(tiny.prepared(tiny.make_model(), **OFFLOADING).lm)
    other = tiny.make_model(seed=1)
    copied.load_state_dict(other.state_dict())
    torch.testing.assert_close(loss_of(copied, random_ids(40)), loss_of(other, random_ids(40)))


def test_compiled_layers_are_offloaded_and_long_ones_tiled(small, monkeypatch):
    """The short graph is recomputed after a long one has run, and has to find the code that it was made with."""
    real_compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda code, **_: real_compile(code, dynamic=True, backend="aot_eager"))
    short, long = random_ids(12), random_ids(40)
    truth = tiny.make_model(num_hidden_layers=3)
    expected = plain.gradient(truth, loss_of(truth, short) + loss_of(truth, long))
    for options in ({}, CHECKPOINTING):
        policy = tiny.prepared(tiny.make_model(num_hidden_layers=3), torch_compile=True, **OFFLOADING | options)
        with recorded_transfers(monkeypatch) as transfers:
            dormant = policy.run(partial(loss_of, ids=short))
        assert len(transfers) == 2
        found = plain.gradient(policy.module, dormant + policy.run(partial(loss_of, ids=long)))
        assert plain.relative_error(found, expected) < 1e-5


@pytest.mark.parametrize("algorithm", [DPO(), PPO()], ids=["dpo", "critic"])
def test_a_run_with_the_chunked_head_and_kept_prompts(run, monkeypatch, algorithm):
    def update(**options):
        model = tiny.make_model(num_hidden_layers=3)
        start = plain.weights(model)
        settings = {"max_steps": 2, "learning_rate": 0.01, "max_tokens_per_microbatch": 30}
        return run(algorithm, model=model, **settings, **options).weights - start

    monkeypatch.setattr("rollout.logprobs.chunked_head.CHUNK_LOGITS", 4 * tiny.VOCABULARY)
    expected = update()
    shrink(monkeypatch, tile=6)
    assert plain.relative_error(update(**OFFLOADING), expected) < 1e-4


RANK_CASES = [OFFLOADING, CHECKPOINTING | OFFLOADING, CHECKPOINTING | OFFLOADING | LORA]


@pytest.mark.parametrize(
    ("sharding", "cases"),
    [("fsdp2", RANK_CASES), ("zero3", RANK_CASES), ("zero2", RANK_CASES[:2])],
    ids=["fsdp2", "zero3", "zero2"],
)
def test_ranks_with_unequal_numbers_of_tiles(two_ranks, saved_model, tmp_path, sharding, cases):
    """Each rank has a dormant graph. A pass is tiled in one rank and not in the other, or in both but not alike."""
    folder = str(saved_model(num_hidden_layers=4))
    layout = {"sharding": sharding, "optim": "sgd", "max_grad_norm": 0}
    if sharding != "fsdp2":
        layout["deepspeed"] = deepspeed_json(tmp_path, int(sharding[-1]))
    lengths = [(13, 67, 37), (53, 11, 67)]  # by rank

    def work():
        return [updates_on_a_rank(folder, layout | case, lengths) for case in cases]

    for case, (before, after, copied_sizes, tile_passes) in zip(cases, two_ranks(work)[0], strict=True):
        truth = tiny.prepared(folder, fast_kernels=False, lora=case.get("lora")).module
        truth.load_state_dict(before, strict=False)
        loss = sum(loss_of(truth, random_ids(length)) for own in lengths for length in own)
        found = torch.cat([(before[name] - after[name]).flatten() for name, _ in truth.named_parameters()])
        assert plain.relative_error(found, plain.gradient(truth, loss)) < 1e-4
        assert tile_passes
        assert copied_sizes
        assert all(any(size % length == 0 for length in lengths[0]) for size in copied_sizes)  # so no weight's


def updates_on_a_rank(folder, options, lengths):
    """The weights before and after one SGD step at rate 1, the sizes of what left the device, and the tiled passes."""
    copied_sizes, tile_passes = [], []
    with pytest.MonkeyPatch.context() as patch, Ranks(use_cpu=True) as ranks:
        shrink(patch)
        host_page, checkpoint_tiles = copy_stream.host_page, mlp_tiling._checkpoint_tiles
        patch.setattr(copy_stream, "PAGE_BYTES", 1 << 23)
        patch.setattr(copy_stream, "host_page", lambda like: copied_sizes.append(len(like)) or host_page(like))
        patch.setattr(mlp_tiling, "_checkpoint_tiles", lambda *args: tile_passes.append(1) or checkpoint_tiles(*args))
        with closing(make_sharder(SharderOptions(**options), ranks)) as sharder:
            sharder.load_policy(folder)
            policy = sharder.policy
            before = {name: policy.whole(name).clone() for name in policy.weights}
            first, *later = (partial(loss_of, ids=random_ids(length)) for length in lengths[ranks.rank])
            with torch.no_grad():
                policy.run(later[0])
            dormant = policy.run(first)
            for work in later:
                sharder.backward(policy.run(work))
            sharder.backward(dormant)
            sharder.step(1.0)
            return before, {name: policy.whole(name).clone() for name in policy.weights}, copied_sizes, len(tile_passes)
