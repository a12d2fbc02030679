"""--bf16 on every Sharder: what is sent, what is held, and what stays float32."""

import math
from collections import Counter
from contextlib import closing
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from algos import DPO, GRPO
from rollout import attention_hook
from rollout.logprobs import chunked_head
from sharding import Placement, Sharder
from sharding.backends import registry
from sharding.backends.registry import make_sharder
from sharding.distributed.ranks import Ranks
from sharding.models.unsharded_model import UnshardedModel
from sharding.options import Lora, SharderOptions
from sharding.state.sharded_state import ShardedState
from tests import plain, tiny
from tests.sharding.layouts import SPLIT, deepspeed_json

EVERY = ["ddp", "fsdp2", "zero1", "zero2", "zero3", "examples.sharder:SplitOptimizer"]


class Traffic(TorchDispatchMode):
    """The bytes that gathers deliver, and the bytes that reductions take, by dtype."""

    def __init__(self):
        super().__init__()
        self.gathered, self.reduced = Counter(), Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = str(function).replace("_", "")
        if "c10d" in name and ("allgather" in name or "reduce" in name):
            operand = args[1] if "reducescatter" in name else args[0]
            for tensor in torch.utils._pytree.tree_leaves(operand):
                if tensor.numel() > 1:  # not a norm or a flag
                    (self.reduced if "reduce" in name else self.gathered)[tensor.dtype] += tensor.nbytes
        return function(*args, **kwargs or {})


def on_a_sharder(pool, sharding, folder, source, work, **options):
    json = deepspeed_json(folder, int(sharding[-1])) if sharding.startswith("zero") else None

    def job():
        with (
            Ranks() as ranks,
            closing(make_sharder(SharderOptions(sharding=sharding, deepspeed=json, **options), ranks)) as sharder,
        ):
            sharder.load_policy(str(source))
            return work(sharder)

    return pool(job)


def loss_of(lm):
    ids = torch.arange(5, 15)[None]
    return lm(input_ids=ids, labels=ids, use_cache=False).loss


@pytest.mark.parametrize("sharding", SPLIT)
def test_gathers_take_half_the_bytes_and_reductions_stay_float32(two_ranks, model_dir, tmp_path, sharding):
    def traffic(sharder):
        reference = sharder.reference()
        with Traffic() as seen:
            with torch.no_grad():
                reference.run(loss_of)
            sharder.policy.run_apart(loss_of)
            sharder.backward(sharder.policy.run(loss_of))
            sharder.step(1e-3)
        return seen.gathered, seen.reduced

    (exact, exact_reduced), (rough, rough_reduced) = (
        on_a_sharder(two_ranks, sharding, tmp_path, model_dir, traffic, bf16=bf16)[0] for bf16 in (False, True)
    )
    assert exact.total() > 4 * 4 * tiny.make_model().num_parameters() * 0.9  # four passes
    assert 2 * rough.total() == exact.total()
    assert rough_reduced == exact_reduced
    assert set(rough_reduced) == {torch.float32}


@pytest.mark.parametrize("sharding", ["zero1", "zero2"])
def test_the_lower_zero_stages_reduce_in_float32(two_ranks, model_dir, tmp_path, sharding):
    def reduced(sharder):
        with Traffic() as seen:
            sharder.backward(sharder.policy.run(loss_of))
            sharder.step(1e-3)
        return set(seen.reduced)

    assert on_a_sharder(two_ranks, sharding, tmp_path, model_dir, reduced, bf16=True) == [{torch.float32}] * 2


@pytest.mark.parametrize("sharding", EVERY)
def test_a_lora_base_and_a_reference_take_two_bytes_a_weight(two_ranks, model_dir, tmp_path, sharding):
    def held(sharder):
        base_parts = [part for name, part in sharder.policy.parts().items() if "lora_" not in name]
        models = (base_parts, sharder.reference(str(model_dir)).parts().values())
        adapter = {part.dtype for part in sharder.policy.parts(trainable=True).values()}
        return [sum(part.nbytes for part in parts) for parts in models], adapter

    whole = 2 * tiny.make_model().num_parameters()
    for sizes, adapter in on_a_sharder(two_ranks, sharding, tmp_path, model_dir, held, bf16=True, lora=Lora()):
        assert sizes == [whole // 2 if sharding in SPLIT else whole] * 2
        assert adapter == {torch.float32}


@pytest.mark.parametrize("kind", ["base", "reference"])
def test_a_frozen_model_never_passes_through_a_whole_float32_copy(tmp_path, kind):
    model = tiny.make_model(num_hidden_layers=40, hidden_size=64, intermediate_size=256).bfloat16()
    model.save_pretrained(tmp_path)
    with closing(
        make_sharder(SharderOptions(sharding="none", bf16=True, lora=Lora(r=1)), Ranks(use_cpu=True))
    ) as sharder:
        if kind == "reference":
            sharder.load_policy(tiny.make_model())
        with torch.profiler.profile(profile_memory=True) as profile:
            (sharder.load_policy if kind == "base" else sharder.frozen)(str(tmp_path))
    mapped = (tmp_path / "model.safetensors").stat().st_size  # which the profiler counts too
    assert 2 <= (plain.peak_bytes(profile) - mapped) / model.num_parameters() < 2.4


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("sharding", SPLIT)
def test_a_layer_is_whole_only_until_it_is_sharded(two_ranks, tmp_path, sharding, bf16):
    model = tiny.make_model(num_hidden_layers=8)
    model.save_pretrained(tmp_path)

    def work(sharder):
        units, storages, most = UnshardedModel.units, [], []

        def watched(self, device):
            for unit in units(self, device):
                storages.extend(StorageWeakRef(w.untyped_storage()) for w in unit.parameters() if type(w) is Parameter)
                most.append(sum(not storage.expired() for storage in storages))
                yield unit

        with patch.object(UnshardedModel, "units", watched):
            sharder.reference()
        return max(most[:-1])

    in_a_layer = len(list(model.model.layers[0].parameters()))
    assert max(on_a_sharder(two_ranks, sharding, tmp_path, tmp_path, work, bf16=bf16)) <= 2 * in_a_layer


@pytest.mark.parametrize("sharding", EVERY)
def test_an_adamw_step_of_1e_6_moves_the_master_weights(on_ranks, alone, sharding):
    settings = {"learning_rate": 1e-6, "adam_epsilon": 1e-8, "weight_decay": 0, "max_steps": 1}
    found = on_ranks(DPO(), sharding=sharding, bf16=True, **settings)
    assert found.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    before = dict(tiny.make_model().named_parameters())
    moves = torch.cat([(x - before[name]).abs().flatten() for name, x in found.weights.items() if "layers" in name])
    assert moves.max() < 1.2e-6  # so the masters began with the float32 values, and not with rounded ones
    assert (moves > 0.8e-6).float().mean() > 0.99


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("sharding", ["fsdp2", "zero1", "zero3"])
def test_the_first_kl_is_zero_and_the_sampler_follows_the_update(on_ranks, sharding, lora):
    settings = {"use_peft": lora, "learning_rate": 0.01, "gradient_checkpointing": True}
    rows = on_ranks(GRPO(beta=0.1, num_generations=2), sharding=sharding, bf16=True, **settings).metrics
    assert rows[0]["kl"] == 0
    assert rows[2]["kl"] > 0.01
    assert max(row["sampling/sampling_logp_difference/mean"] for row in rows) < 0.05


@pytest.mark.parametrize("sharding", ["ddp", *SPLIT])
def test_the_sampler_has_graphs_under_every_sharder(two_ranks, model_dir, tmp_path, sharding):
    def sample(sharder):
        from rollout import Request, Sampling
        from rollout.engines.torch.torch_rollout import TorchRollout
        from rollout.logprobs.path_selection import choose_logprob_path
        from tests import gpu_stand_ins

        with pytest.MonkeyPatch.context() as patch:
            gpu_stand_ins.install(patch)
            with choose_logprob_path(sharder.policy, 64):
                rollout = TorchRollout(tiny.setup_of(sharder.policy, ()))
                [[found]] = rollout.generate([Request([5, 6], [1], 4 + 3 * sharder.ranks.rank)], Sampling())
        return rollout.decoding.use_graphs, rollout.decoding.kernel.__name__, found.ids, found.sampling_logps

    for has_graphs, kernel, ids, logps in on_a_sharder(two_ranks, sharding, tmp_path, model_dir, sample, bf16=True):
        assert (has_graphs, kernel) == (True, "varlen")
        assert logps == pytest.approx(plain.logps(tiny.make_model(), [5, 6], ids).tolist(), abs=0.15)


@pytest.mark.parametrize("lora", [None, Lora()], ids=["full", "lora"])
@pytest.mark.parametrize("sharding", ["ddp", "zero2", *SPLIT])
def test_the_stream_comes_in_the_engines_dtype(two_ranks, model_dir, tmp_path, sharding, lora):
    def streams(sharder):
        return [{n: x.clone() for n, x in s} for s in (sharder.stream(), sharder.stream_as(torch.bfloat16))]

    [(exact, rough), _] = on_a_sharder(two_ranks, sharding, tmp_path, model_dir, streams, bf16=True, lora=lora)
    for name, weight in tiny.make_model().named_parameters():
        assert torch.equal(exact[name], weight.bfloat16().float() if lora else weight)
        assert rough[name].dtype == (torch.bfloat16 if weight.ndim > 1 else torch.float32)
        assert torch.equal(rough[name], exact[name].to(rough[name].dtype))


@pytest.mark.parametrize("lora", [None, Lora()], ids=["full", "lora"])
@pytest.mark.parametrize("sharding", ["ddp", *SPLIT])
def test_a_checkpoint_knows_its_reference_in_either_precision(two_ranks, model_dir, tmp_path, sharding, lora):
    def work(sharder):
        return ShardedState(sharder).fingerprint(sharder.reference())

    [exact] = on_a_sharder(lambda job: [job()], "none", tmp_path, model_dir, work, lora=lora)
    assert on_a_sharder(two_ranks, sharding, tmp_path, model_dir, work, lora=lora, bf16=True) == [exact] * 2


@pytest.mark.parametrize("sharding", ["ddp", "zero2", *SPLIT])
def test_small_moves_of_a_bf16_reference_add_up(two_ranks, model_dir, saved_model, tmp_path, sharding):
    other = str(saved_model(initializer_range=0.31))

    def moved(sharder):
        reference = sharder.reference(other, moving=True)
        for _ in range(30):
            sharder.move(reference, 0.03)  # each is a thousandth of a weight, which bf16 would round away
        with reference.on_device():
            return reference.whole("lm_head.weight").clone()

    start = AutoModelForCausalLM.from_pretrained(other).lm_head.weight
    expected = start.lerp(tiny.make_model().lm_head.weight, 1 - 0.97**30)
    options = {"bf16": True, "offload_frozen_models": True}
    for found in on_a_sharder(two_ranks, sharding, tmp_path, model_dir, moved, **options):
        assert found.dtype == torch.bfloat16
        assert plain.relative_error(found.float(), expected) < 0.2 * plain.relative_error(start, expected)


@pytest.mark.parametrize("sharding", ["ddp", *SPLIT])
def test_a_parked_reference_holds_no_device_memory_between_uses(two_ranks, model_dir, tmp_path, sharding):
    def work(sharder):
        reference = sharder.reference()
        with reference.on_device(), torch.no_grad():
            storages = [reference.placement.local(weight).untyped_storage() for weight in reference.weights.values()]
            in_use = sum(storage.nbytes() for storage in storages)
        with torch.no_grad():
            losses = [float(model.run(loss_of)) for model in (reference, reference, sharder.policy)]
        return in_use, sum(storage.nbytes() for storage in storages), losses

    options = {"bf16": True, "offload_frozen_models": True}
    for in_use, parked, losses in on_a_sharder(two_ranks, sharding, tmp_path, model_dir, work, **options):
        assert in_use > 0
        assert parked == 0
        assert len(set(losses)) == 1


@pytest.mark.parametrize("sharding", SPLIT)
def test_parking_changes_no_result(on_ranks, alone, sharding):
    moving = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.3}
    on_ranks(DPO(), sharding=sharding, offload_frozen_models=True, **moving).assert_same(alone(DPO(), **moving))


@pytest.mark.parametrize("sharding", ["zero1", "zero3"])
def test_weights_that_the_user_froze_keep_their_float32_values(on_ranks, sharding):
    model = tiny.make_model()
    model.model.layers[0].requires_grad_(False)
    found = on_ranks(DPO(), model=model, tokenizer=tiny.make_tokenizer(), sharding=sharding, bf16=True)
    for name, weight in tiny.make_model().named_parameters():
        assert torch.equal(found.weights[name], weight) == ("layers.0" in name)


class Matmuls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.__name__.split(".")[0].endswith("mm"):
            self.dtypes.add(args[-1].dtype if isinstance(args[-1], torch.Tensor) else args[0].dtype)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("sharding", ["ddp", *SPLIT])
def test_experts_compute_in_bf16(two_ranks, saved_model, tmp_path, sharding):
    def work(sharder):
        experts, seen = sharder.policy.lm.model.layers[0].mlp.experts, []

        def watched(*arguments):
            with Matmuls() as matmuls:
                output = type(experts).forward(experts, *arguments)
            seen.append(matmuls.dtypes - {torch.int32})  # not a grouped matmul's offsets
            seen.append({experts.gate_up_proj.dtype, output.dtype})
            return output

        experts.forward = watched
        sharder.backward(sharder.policy.run(loss_of))
        sharder.policy.run_apart(loss_of)
        return set().union(*seen)

    found = on_a_sharder(two_ranks, sharding, tmp_path, saved_model("qwen3_moe"), work, bf16=True)
    assert found == [{torch.bfloat16}] * 2


@pytest.mark.parametrize("kind", ["llama", "gpt_neox"])
def test_qloras_attention_and_cache_are_bf16(run, saved_model, monkeypatch, kind):
    seen, forward = set(), attention_hook.forward

    def watched(lm, layout, *arguments, **options):
        attend = layout.attend

        def noting(query, key, value, *rest):
            if torch.is_autocast_enabled("cpu"):  # not in a float32 probe
                seen.add((type(layout).__name__, value.dtype))
            return attend(query, key, value, *rest)

        layout.attend = noting
        return forward(lm, layout, *arguments, **options)

    monkeypatch.setattr(attention_hook, "forward", watched)
    found = run(
        GRPO(beta=0.1), model=saved_model(kind, hidden_size=64, intermediate_size=64), load_in_4bit=True, bf16=True
    )
    assert seen == {(layout, torch.bfloat16) for layout in ("PackedBatch", "_Prefill", "_Step")}
    assert found.metrics[0]["kl"] == 0


@pytest.mark.parametrize(
    ("kind", "adapter"),
    [
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.gate_up_proj"]}),
        ("llama", {"target_modules": ["q_proj", "lm_head"], "use_dora": True}),
    ],
    ids=["experts", "dora on the head"],
)
def test_adapters_that_read_their_base_weights(run, monkeypatch, kind, adapter):
    def update(bf16):
        model = get_peft_model(tiny.make_model(kind, initializer_range=0.05), LoraConfig(r=2, **adapter))
        before = plain.weights(model)
        return run(DPO(), model=model, bf16=bf16).weights - before

    monkeypatch.setattr(chunked_head, "CHUNK_LOGITS", 7 * tiny.VOCABULARY)
    assert plain.relative_error(update(True), update(False)) < 0.2


def test_a_moving_copy_of_the_policy_begins_unrounded(model_dir, tmp_path):
    def work(sharder):
        return sharder.reference(moving=True).masters

    [masters] = on_a_sharder(lambda job: [job()], "none", tmp_path, model_dir, work, bf16=True)
    torch.testing.assert_close(masters, dict(tiny.make_model().named_parameters()), rtol=0, atol=0)


def test_zero3_says_that_it_does_not_compile(two_ranks, model_dir, tmp_path):
    def job():
        with patch.object(registry.log, "warning") as warning, Ranks() as ranks:
            with closing(make_sharder(SharderOptions(sharding="zero3", torch_compile=True), ranks)) as sharder:
                sharder.load_policy(str(model_dir))
            return sharder.policy.compiled, "--torch_compile has no effect" in warning.call_args[0][0]

    assert two_ranks(job) == [(False, True)] * 2


def test_a_callers_float32_base_is_given_back_unrounded(run):
    model = tiny.make_model()
    run(DPO(), model=model, use_peft=True, bf16=True)
    found = {name.replace(".base_layer", ""): x for name, x in model.named_parameters() if "lora_" not in name}
    torch.testing.assert_close(found, dict(tiny.make_model().named_parameters()), rtol=0, atol=0)


def test_a_plug_in_that_does_not_ask_for_bf16_weights_gets_float32_ones():
    class Earlier(Sharder):
        backward = step = None

        def place(self, model: UnshardedModel, trainable):
            self.dtypes = {weight.dtype for weight in model.whole(self.ranks.device).parameters()}
            return Placement(model.root)

    sharder = Earlier(SharderOptions(bf16=True), Ranks(use_cpu=True))
    frozen = sharder.frozen(tiny.make_model())
    assert sharder.dtypes == {torch.float32}
    assert frozen.run_apart(lambda lm: lm(torch.tensor([[5]])).logits).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("sharding", "settings"),
    [
        ("fsdp2", {}),
        ("zero1", {}),
        ("zero1", {"cpu_offload": True}),
        ("zero2", {"use_peft": True}),
        ("zero3", {}),
        ("zero3", {"use_peft": True, "cpu_offload": True}),
    ],
    ids=str,
)
def test_a_resume_is_bit_exact_and_another_layout_can_go_on(on_ranks, sharding, settings):
    moving = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.3}
    settings = settings | moving | {"bf16": True, "save_steps": 1, "sharding": sharding}
    whole = on_ranks(DPO(), **settings)
    settings["resume_from_checkpoint"] = whole.folder / "checkpoint-1"
    on_ranks(DPO(), **settings).assert_same(whole, within=0)
    elsewhere = on_ranks(DPO(), pool=lambda job: [job()], **settings | {"sharding": "none", "cpu_offload": False})
    assert [row["loss"] for row in elsewhere.metrics] == pytest.approx([row["loss"] for row in whole.metrics], abs=0.02)


@pytest.mark.parametrize("sharding", ["zero1", "zero2", "zero3"])
def test_deepspeed_skips_a_bf16_step_that_is_not_finite(two_ranks, model_dir, tmp_path, sharding):
    def work(sharder):
        before = sharder.policy.whole("lm_head.weight").clone()
        sharder.backward(sharder.policy.run(loss_of) * (math.nan if sharder.ranks.rank else 1))
        norms = [sharder.step(1e-2)]
        is_kept = torch.equal(sharder.policy.whole("lm_head.weight"), before)
        sharder.backward(sharder.policy.run(loss_of))
        norms.append(sharder.step(1e-2))
        return [math.isfinite(norm) for norm in norms], is_kept

    assert on_a_sharder(two_ranks, sharding, tmp_path, model_dir, work, bf16=True) == [([False, True], True)] * 2
