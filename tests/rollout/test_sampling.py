"""The built-in Rollout."""

from contextlib import contextmanager

import pytest
import torch
from scipy.stats import chisquare
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from rollout.engines.torch.torch_rollout import TorchRollout
from rollout.interface import Request, Sampling, sample_seed
from rollout.logprobs.path_selection import choose_logprob_path
from tests import plain, tiny


@contextmanager
def rollout_of(model, end_tokens=tiny.END_TOKENS, max_sequences=64, token_budget=100):
    policy = tiny.prepared(model)
    with choose_logprob_path(policy, 64):
        yield TorchRollout(
            tiny.setup_of(
                policy, end_tokens, max_sequences_in_flight=max_sequences, max_tokens_per_microbatch=token_budget
            )
        )


def requests(count=5):
    prompts = [group.prompt_ids for group in tiny.random_groups()]
    return [Request(p, [sample_seed(0, 1, row, i) for i in range(count)], 10 + row) for row, p in enumerate(prompts)]


def ids_of(results):
    return [[completion.ids for completion in group] for group in results]


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(),
        Sampling(temperature=1.6, top_k=4),
        Sampling(temperature=2, top_p=0.8),
        Sampling(temperature=2, min_p=0.2),
        Sampling(repetition_penalty=3.0, temperature=1.5, top_k=8, top_p=0.9, min_p=0.05),
    ],
)
def test_pairs_of_tokens_fit_the_models_distribution(kind, sampling):
    size, count, prompt = 12, 4000, [3, 4, 5]
    model = tiny.make_model(kind, vocab_size=size)
    warp = LogitsProcessorList(
        [
            RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)),
            TemperatureLogitsWarper(float(sampling.temperature)),
            MinPLogitsWarper(sampling.min_p),
            TopKLogitsWarper(sampling.top_k or size),
            TopPLogitsWarper(sampling.top_p),
        ]
    )

    @torch.no_grad()
    def probabilities(rows):
        return warp(torch.tensor(rows), model(torch.tensor(rows)).logits[:, -1]).double().softmax(-1)

    expected = count * (probabilities([prompt]).T * probabilities([[*prompt, t] for t in range(size)])).flatten()
    with rollout_of(model, end_tokens=(), max_sequences=1000) as rollout:
        [samples] = rollout.generate([Request(prompt, [sample_seed(0, 1, 0, i) for i in range(count)], 2)], sampling)
    found = torch.tensor([sample.ids[0] * size + sample.ids[1] for sample in samples]).bincount(minlength=size**2)

    assert found[expected == 0].sum() == 0
    bins = torch.where(expected >= 5, torch.arange(size**2), expected.argmax())  # rare pairs join the commonest
    found, expected = (bins.bincount(x.double())[bins.unique()] for x in (found, expected))
    assert len(found) > 3
    assert chisquare(found, expected).pvalue > 1e-3


@pytest.mark.parametrize("kind", ["mistral", "lfm2"])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(repetition_penalty=2.0)])
def test_a_sample_does_not_depend_on_its_company(kind, sampling):
    with rollout_of(tiny.make_model(kind)) as rollout:
        together = ids_of(rollout.generate(requests(), sampling))
        assert ids_of(rollout.generate(requests()[::-1], sampling))[::-1] == together
        assert ids_of(rollout.generate(requests(2), sampling)) == [group[:2] for group in together]
    for bound in (1, 3, 11):
        with rollout_of(tiny.make_model(kind), max_sequences=bound, token_budget=1) as rollout:
            assert ids_of(rollout.generate(requests(), sampling)) == together
    assert len({tuple(ids) for group in together for ids in group}) > 12


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
@pytest.mark.parametrize("bound", [3, 64])
def test_a_prompt_is_prefilled_once_and_only_live_rows_are_computed(kind, bound):
    model, fed = tiny.make_model(kind), []
    with rollout_of(model, max_sequences=bound) as rollout:
        model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].numel()))
        results = ids_of(rollout.generate(requests(), Sampling()))
    lengths = [len(ids) for group in results for ids in group]
    assert len(set(lengths)) > 3
    assert sum(fed) == sum(len(request.prompt_ids) for request in requests()) + sum(n - 1 for n in lengths)
    assert max(fed[1:]) <= bound  # the first is the long prompt's prefill


def test_either_end_token_stops_a_sample_and_one_in_the_prompt_does_not():
    model, prompt = tiny.make_model(vocab_size=12, pad_token_id=2), [5, 2, 6, 7, 2, 4]
    with rollout_of(model, end_tokens=[2, 7]) as rollout:
        [samples] = rollout.generate([Request(prompt, list(range(60)), 4)], Sampling(temperature=3))
    assert {sample.ids[-1] for sample in samples if sample.finished} == {2, 7}
    for sample in samples:
        assert not {2, 7} & set(sample.ids[:-1])
        assert sample.finished == (sample.ids[-1] in (2, 7))
        assert sample.finished or len(sample.ids) == 4
        assert sample.mask == [True] * len(sample.ids)
        assert sample.sampling_logps == pytest.approx(plain.logps(model, prompt, sample.ids, 3).tolist(), abs=1e-5)


def test_greedy_with_a_repetition_penalty_equals_generate():
    model, prompt = tiny.make_model(vocab_size=12), [3, 4, 5]
    with rollout_of(model, end_tokens=()) as rollout:
        [[found]] = rollout.generate([Request(prompt, [None], 15)], Sampling(repetition_penalty=4.0))
    assert (
        found.ids
        == model.generate(torch.tensor([prompt]), repetition_penalty=4.0, max_new_tokens=15, eos_token_id=None)[
            0, 3:
        ].tolist()
    )


def test_every_part_of_a_samples_address_changes_its_seed():
    addresses = [(a, b, c, d) for a in (0, 1, 11) for b in (0, 1, 11) for c in (0, 1, 11) for d in (0, 1, 11)]
    assert len({sample_seed(*address) for address in addresses}) == len(addresses)
