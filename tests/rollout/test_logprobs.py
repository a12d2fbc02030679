"""What the packed path costs, and how groups become micro-batches."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rollout import Episode, LogitsRequest, completions_of
from rollout.logprobs import chunked_head
from rollout.logprobs.group_splitting import split_into_microbatches
from rollout.logprobs.logprob_path import LogProbPath
from rollout.logprobs.path_selection import choose_logprob_path
from sharding import UserError
from tests import tiny


@pytest.fixture
def packed():
    policy = tiny.prepared(tiny.make_model("qwen2"))
    with choose_logprob_path(policy, 256) as path:
        yield policy, path


class Shapes(TorchDispatchMode):
    """The shape of every tensor that is computed."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.seen.update(tuple(x.shape) for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        return result


@pytest.mark.parametrize("request_", ["packed", "plain"])
def test_a_prompt_gives_the_same_log_probs_alone_and_beside_longer_ones(request_):
    policy, groups = tiny.prepared(tiny.make_model("gpt2")), tiny.random_groups([(30, (9, 4)), (3, (5,))])
    with choose_logprob_path(policy, 40, request_) as path:
        torch.testing.assert_close(path(policy, groups).logps[-5:], path(policy, groups[1:]).logps, rtol=0, atol=1e-5)


def test_saved_vocabulary_wide_activations_do_not_grow(packed, monkeypatch):
    policy, path = packed
    monkeypatch.setattr(chunked_head, "CHUNK_LOGITS", 7 * tiny.VOCABULARY)
    weights = {weight.untyped_storage().data_ptr() for weight in policy.lm.parameters()}

    def saved(length):
        sizes = []

        def pack(x):
            if tiny.VOCABULARY in x.shape and x.untyped_storage().data_ptr() not in weights:
                sizes.append(x.numel())
            return x

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            path(policy, tiny.random_groups([(4, (length, length))]))
        return sum(sizes)

    assert saved(10) == saved(100) == chunked_head.CHUNK_LOGITS
    path = LogProbPath("single", path.head)
    assert saved(100) == 0
    path = LogProbPath("packed", head=None)  # the count does see logits where there are some
    assert saved(100) == 10 * saved(10) > 0


def test_nothing_grows_with_the_square_of_the_row_or_with_row_times_vocabulary(packed, monkeypatch):
    policy, path = packed
    monkeypatch.setattr(chunked_head, "CHUNK_LOGITS", 10 * tiny.VOCABULARY)
    with Shapes() as shapes:
        path(policy, tiny.random_groups([(10, (11,) * 8)] * 5)).logps.sum().backward()
    assert (1, 450, 32) in shapes.seen  # each prompt once, and no padding
    assert [shape for shape in shapes.seen if sum(size > 64 for size in shape) > 1] == []


def test_entropy_is_the_distributions_at_the_temperature(packed):
    policy, path = packed
    [group] = tiny.random_groups([(4, (6,))])
    logits = tiny.make_model("qwen2")(torch.tensor([group.prompt_ids + group.completions[0].ids])).logits[0, 3:-1]
    expected = torch.distributions.Categorical(logits=logits / 0.5).entropy()
    torch.testing.assert_close(path(policy, [group], 0.5).entropy, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("layout", ["packed", "padded", "single"])
@pytest.mark.parametrize("chunked", [True, False])
def test_an_environments_tokens_skip_the_head(packed, layout, chunked, monkeypatch):
    policy, path = packed
    monkeypatch.setattr(chunked_head, "CHUNK_LOGITS", 8 * 3 * tiny.VOCABULARY)
    groups = tiny.random_groups([(5, (9, 7, 2)), (3, (6, 8))])
    first, second, failed, single_turn, last = completions = completions_of(groups)
    for completion in (first, second, single_turn, last):
        completion.mask = [index % 4 in (1, 2) for index in range(len(completion.ids))]
    failed.mask = [False, False]
    for completion in (first, second, failed, last):
        completion.episode = Episode()
    scored = torch.tensor([*first.mask, *second.mask, *[True] * 8, *last.mask])

    plain_model = tiny.make_model("qwen2")
    logits = torch.cat(
        [
            plain_model(torch.tensor([group.prompt_ids + completion.ids])).logits[0, len(group.prompt_ids) - 1 : -1]
            for group in groups
            for completion in group.completions
        ]
    )
    ids = torch.tensor([token for completion in completions for token in completion.ids])
    expected = torch.distributions.Categorical(logits=logits).log_prob(ids) * scored
    expected.sum().backward()

    seen = []

    def reduce(logits, teacher):
        seen.append(len(logits))
        return {"teacher": teacher[:, 0]}

    if layout != "packed":
        policy = tiny.prepared(tiny.make_model("qwen2"))
    path = LogProbPath(layout, path.head if chunked else None)
    request = LogitsRequest(reduce=reduce, frozen={"teacher": path.deferred_logits(policy, groups, sequences=6)})
    scores = path(policy, groups, request=request)
    assert sum(seen) == scored.sum() < len(ids)
    torch.testing.assert_close(scores.from_logits["teacher"], logits[:, 0] * scored, rtol=0, atol=1e-4)

    logps = path(policy, groups, sequences=6).logps  # in the single layout, with a dummy pass
    logps.sum().backward()
    torch.testing.assert_close(logps, expected, rtol=0, atol=1e-4)
    for ours, theirs in zip(policy.lm.parameters(), plain_model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-3)


@given(
    shapes=st.lists(st.tuples(st.integers(1, 20), st.lists(st.integers(1, 20), min_size=1, max_size=6)), max_size=6),
    budget=st.integers(1, 150),
    layout=st.sampled_from(["packed", "padded", "single"]),
    whole=st.booleans(),
)
def test_microbatches_hold_each_completion_once_within_the_budget(shapes, budget, layout, whole):
    groups, path = tiny.random_groups(shapes), LogProbPath(layout, None)
    batches = split_into_microbatches(path, groups, budget, whole)

    def pairs(groups):
        return sorted((id(c), g.prompt_ids) for g in groups for c in g.completions)

    pieces = [group for batch in batches for group in batch]
    assert pairs(pieces) == pairs(groups)
    assert not whole or len(pieces) == len(groups)
    for batch in batches:
        prompt = len(batch[0].prompt_ids)
        room = prompt + budget // 4 if len(batch) == 1 and prompt >= budget else budget
        assert path.cost(batch) <= room or (len(batch) == 1 and (whole or len(batch[0].completions) == 1))


def test_a_prompt_over_the_budget_is_not_computed_again_for_every_completion():
    assert (
        len(split_into_microbatches(LogProbPath("packed", None), tiny.random_groups([(4000, (64,) * 8)]), 2048, False))
        == 1
    )


def test_a_microbatch_grows_past_enough_only_to_share_a_start():
    path, groups = LogProbPath("packed", None), tiny.random_groups([(10, (20, 20))] * 4)
    assert [len(batch) for batch in split_into_microbatches(path, groups, 1000, False, enough=110)] == [2, 2]
    for group in groups:
        group.prompt_ids[:0] = range(100)
    assert [len(batch) for batch in split_into_microbatches(path, groups, 1000, False, enough=110)] == [4]
    assert [len(batch) for batch in split_into_microbatches(path, groups, 200, False, enough=110)] == [2, 2]


def test_the_packed_path_refuses_a_model_that_it_has_not_set_up():
    earlier_reference = tiny.prepared(tiny.make_model(seed=1))
    with choose_logprob_path(tiny.prepared(tiny.make_model()), longest=64) as path:
        assert path.layout == "packed"
        with pytest.raises(UserError, match="not set up for the packed log-prob path"):
            path(earlier_reference, tiny.random_groups(), 1.0)
