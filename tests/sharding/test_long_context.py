"""Kept prompts and sequence parallelism on real ranks, against plain torch and against one process."""

from contextlib import closing
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from algos import DPO, GRPO, KTO, PPO, RLOO, SFT, Distill, ReMax, RewardModel, UserError, train
from rollout import SequenceParallelLimits, choose_logprob_path, make_microbatches
from rollout.logprobs.path_selection import PACKED_MODEL_TYPES
from rollout.logprobs.ulysses import split_heads
from sharding import Lora, Ranks, Sharder, SharderOptions, make_sharder
from tests import plain, tiny
from tests.microbatch_updates import assert_plain, update
from tests.ranks import Pool
from tests.sharding.layouts import SHARDERS, SPLIT, deepspeed_json, share_held

# On two ranks, the first gets two split groups. The second gets one with more pieces, and groups that are not split.
UNEVEN = ((30, (9, 1, 4, 7)), (33, (6, 8)), (31, (8, 7, 9, 6, 5)), (3, (4, 2)), (1, (1,)))
BUDGET = 41
ONE_KEY_HEAD = {"num_key_value_heads": 1}
NINE_HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 36}


@pytest.fixture
def layout(tmp_path):
    def layout(sharding, **options):
        if sharding.startswith("zero"):
            options["deepspeed"] = deepspeed_json(tmp_path, int(sharding[-1]))
        return {"sharding": sharding, **options}

    return layout


@pytest.mark.parametrize("checkpointing", [False, True], ids=["saved", "recomputed"])
@pytest.mark.parametrize("sharding", [*SHARDERS, "zero1"])
def test_each_prompt_is_computed_once_under_every_sharder(two_ranks, layout, sharding, checkpointing):
    options = layout(sharding, gradient_checkpointing=checkpointing)
    of_ranks = two_ranks(partial(update, UNEVEN, BUDGET, **options))
    assert_plain(of_ranks[0], UNEVEN)
    for name in ("tokens", "reference_tokens"):
        long_passes = [[tokens for tokens in getattr(found, name) if tokens > 20] for found in of_ranks]
        assert long_passes == [[29, 32], [30]]


@pytest.mark.parametrize("sharding", SPLIT)
def test_a_prompts_backward_pass_frees_the_layers_behind_it(two_ranks, layout, sharding):
    options = layout(sharding)

    def work():
        held = []  # when each backward pass has reached the first layer

        def watch(policy):
            def on_output(layer, inputs, output):
                if output.requires_grad:
                    output.register_hook(lambda _: held.append(share_held(policy)))

            policy.lm.model.layers[0].register_forward_hook(on_output)

        update(((30, (9, 9, 9)),) * 2, BUDGET, model={"num_hidden_layers": 12}, watch=watch, **options)
        return held

    *of_pieces, of_prompt = two_ranks(work)[0]
    assert len(of_pieces) == 3
    assert of_prompt <= max(of_pieces) + 0.1 < 1


@pytest.mark.parametrize("moving", [False, True], ids=["adapter off", "adapters swapped"])
@pytest.mark.parametrize("sharding", ["ddp", *SPLIT])
def test_a_reference_on_the_policys_base_can_run_while_the_prompt_waits(two_ranks, layout, model_dir, sharding, moving):
    options = SharderOptions(**layout(sharding), lora=Lora(r=2), optim="sgd", fast_kernels=False)

    def trained_adapter(keep_prompts):
        with Ranks() as ranks, make_sharder(options, ranks) as sharder:
            sharder.load_policy(str(model_dir))
            with choose_logprob_path(sharder.policy, 64) as path:
                reference = sharder.reference(moving=moving)
                for _ in range(2):
                    groups = tiny.random_groups(((30, (9, 9)),) * 2)
                    for microbatch in make_microbatches(groups, sharder, path, BUDGET, keep_prompts=keep_prompts):
                        assert bool(microbatch.kept_prompt) == keep_prompts
                        with torch.no_grad():
                            ref_logps = microbatch.score(reference).logps
                        sharder.backward((microbatch.score(sharder.policy).logps - ref_logps - 1).square().sum())
                    sharder.step(0.1)
            return torch.cat([shard.flatten() for shard in sharder.policy.parts(trainable=True).values()])

    (kept, repeated), _ = two_ranks(lambda: (trained_adapter(True), trained_adapter(False)))
    torch.testing.assert_close(kept, repeated, rtol=0, atol=1e-5)


def test_prompts_are_repeated_where_keeping_one_would_hold_up_the_other_rank(two_ranks):
    shapes = ((20, (20, 20)), (2, (19, 19)), (2, (19, 9)))
    first, second = two_ranks(partial(update, shapes, BUDGET, sharding="fsdp2"))
    assert (first.tokens, len(second.tokens)) == ([39, 39], 2)
    assert_plain(first, shapes)


@pytest.mark.parametrize(
    ("model", "budget", "checkpointing"),
    [(ONE_KEY_HEAD, 999, False), (ONE_KEY_HEAD, 20, True), (NINE_HEADS, 20, False)],
    ids=["one key head", "kept and recomputed", "nine heads"],
)
@pytest.mark.parametrize("sharding", [*SHARDERS, "zero1"])
def test_two_sequence_parallel_ranks_give_the_plain_update(two_ranks, layout, sharding, model, budget, checkpointing):
    options = layout(sharding, sequence_parallel_size=2, gradient_checkpointing=checkpointing)
    first, second = two_ranks(partial(update, UNEVEN, budget, model=model, **options))
    assert_plain(first, UNEVEN, model=model)
    assert_plain(second, UNEVEN, model=model)
    alone = update(UNEVEN, 2 * budget, model=model)
    assert first.tokens == second.tokens == first.reference_tokens
    assert sum(first.tokens) <= (sum(alone.tokens) + len(alone.tokens)) / 2


def test_each_architecture_is_sequence_parallel(two_ranks):
    shapes = ((30, (9, 4, 7)), (2, (5, 2)))
    kinds = sorted(PACKED_MODEL_TYPES)
    updates, _ = two_ranks(
        lambda: [update(shapes, 20, kind, sharding="ddp", sequence_parallel_size=2) for kind in kinds]
    )
    for kind, found in zip(kinds, updates, strict=True):
        assert_plain(found, shapes, kind)


@pytest.mark.parametrize("shapes", [((1, (1,)),), ((40, (2,)),)], ids=["fewer tokens than ranks", "all prompt"])
@pytest.mark.parametrize("sharding", SPLIT)
def test_a_rank_whose_slice_scores_no_token(two_ranks, layout, sharding, shapes):
    found, _ = two_ranks(partial(update, shapes, 99, **layout(sharding, sequence_parallel_size=2)))
    assert_plain(found, shapes)


def test_on_four_ranks(tmp_path_factory, layout):
    layouts = [
        layout("ddp", sequence_parallel_size=2),
        layout("fsdp2", sequence_parallel_size=2, shard_group_size=2),
        layout("zero3", sequence_parallel_size=2, gradient_checkpointing=True),
        layout("fsdp2", sequence_parallel_size=4),
    ]
    with closing(Pool(4, tmp_path_factory)) as four:
        for options in layouts:
            budget = BUDGET // options["sequence_parallel_size"]
            of_ranks = four(partial(update, UNEVEN, budget, model=ONE_KEY_HEAD, **options))
            assert_plain(of_ranks[-1], UNEVEN, model=ONE_KEY_HEAD)
            if options["sequence_parallel_size"] == 2:  # two groups, with other rows
                assert of_ranks[0].tokens == of_ranks[1].tokens != of_ranks[2].tokens == of_ranks[3].tokens


@pytest.mark.parametrize("sharding", SPLIT)
def test_in_bf16(two_ranks, layout, sharding):
    found, _ = two_ranks(partial(update, UNEVEN, 20, **layout(sharding, sequence_parallel_size=2, bf16=True)))
    assert plain.relative_error(found.change, update(UNEVEN, 999, bf16=True).change) < 0.05


SAMPLED = {"dataset": tiny.QUESTIONS, "max_completion_length": 8, "max_tokens_per_microbatch": 20}
HELD_OUT = {"eval_dataset": tiny.PAIRS[:3]}
DEMONSTRATIONS = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in tiny.PAIRS]


@pytest.mark.parametrize(
    ("algorithm", "settings", "sharding"),
    [
        (GRPO(num_generations=4, beta=0.1, num_iterations=2, top_entropy_quantile=0.5), SAMPLED, "zero3"),
        (ReMax(), SAMPLED | {"use_peft": True}, "fsdp2"),
        (RLOO(num_generations=3), SAMPLED, "ddp"),
        (PPO(num_generations=3), SAMPLED, "fsdp2"),
        (DPO(precompute_ref_log_probs=True), HELD_OUT, "fsdp2"),
        (KTO(), {}, "ddp"),
        (SFT(), {"dataset": DEMONSTRATIONS}, "zero3"),
        (RewardModel(), HELD_OUT, "fsdp2"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_each_algorithm_is_sequence_parallel(on_ranks, alone, algorithm, settings, sharding):
    settings = settings | {"max_steps": 2}
    on_ranks(algorithm, sharding=sharding, sequence_parallel_size=2, **settings).assert_same(
        alone(algorithm, **settings)
    )


def test_a_teacher_with_other_heads_is_sequence_parallel(on_ranks, alone, saved_model):
    algorithm = Distill(num_generations=4, teacher_model_name_or_path=str(saved_model(**NINE_HEADS)))
    found = on_ranks(algorithm, sharding="zero3", sequence_parallel_size=2, **SAMPLED)
    found.assert_same(alone(algorithm, **SAMPLED))


def test_a_checkpoint_moves_between_sizes_and_resumes_exactly_at_its_own(on_ranks):
    algorithm = GRPO(num_generations=3, beta=0.1, num_iterations=2)
    settings = SAMPLED | {"sharding": "fsdp2", "save_steps": 1, "save_total_limit": 3}
    whole = {size: on_ranks(algorithm, sequence_parallel_size=size, **settings) for size in (1, 2)}
    for saved_at, resumed_at, within in [(2, 2, 0), (2, 1, 1e-5), (1, 2, 1e-5)]:
        checkpoint = str(whole[saved_at].folder / "checkpoint-1")
        resumed = on_ranks(algorithm, sequence_parallel_size=resumed_at, resume_from_checkpoint=checkpoint, **settings)
        torch.testing.assert_close(resumed.weights, whole[saved_at].weights, rtol=0, atol=within)


@pytest.mark.parametrize(
    ("size", "configs", "options", "message"),
    [
        (3, {}, {}, "3 does not divide the 8 rank.s.. Give one of 1, 2, 4."),
        (8, {}, {}, "8 is more than the 4 attention head.s. of the policy. Give one of 1, 2, 4."),
        (4, {"the teacher": {"num_attention_heads": 2}}, {}, "2 attention head.s. of the teacher. Give one of 1, 2."),
        (2, {"the teacher": {"kind": "bloom"}}, {}, "the teacher cannot take: bloom is not known.* Only 1 works."),
        (2, {"the policy": {"kind": "mixtral"}}, {"router_loss": True}, "the router's loss.* Only 1 works."),
        (2, {}, {"logprob_path": "plain"}, "--logprob_path plain"),
    ],
)
def test_a_size_that_cannot_work_is_refused_with_those_that_can(size, configs, options, message):
    configs = {name: tiny.make_config(**overrides) for name, overrides in ({"the policy": {}} | configs).items()}
    with pytest.raises(UserError, match=message):
        SequenceParallelLimits(configs=configs, **options).require(size, world_size=8)


def test_a_reference_that_cannot_is_refused_before_any_weights_load(two_ranks, model_dir, saved_model, tmp_path):
    settings = {"model": model_dir, "ref_model": str(saved_model("bloom")), "dataset": tiny.PAIRS}

    def work():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Sharder, "load_policy", None)
            train(DPO(), sequence_parallel_size=2, output_dir=tmp_path, **settings)

    for error in two_ranks.outcomes(work):
        assert isinstance(error, UserError)
        assert "which --ref_model cannot take" in str(error)


@given(st.integers(1, 8), st.integers(1, 8), st.integers(1, 16))
def test_each_query_head_goes_to_one_rank_and_meets_its_own_key_head(key_heads, queries_per_key, ranks):
    query_heads = key_heads * queries_per_key
    shares = split_heads(query_heads, key_heads, min(ranks, query_heads))
    assert [head for share in shares for head in share.query_heads] == list(range(query_heads))
    for share in shares:
        key_blocks = torch.tensor(share.key_heads).split(share.key_blocks)
        blocks = zip(key_blocks, share.query_blocks, strict=True)
        met = torch.cat([keys.repeat_interleave(queries // len(keys)) for keys, queries in blocks])
        assert met.tolist() == [head // queries_per_key for head in share.query_heads]
