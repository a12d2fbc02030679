"""Every kind of model gives the numbers of its own plain forward pass."""

import pytest
import torch
from transformers import LlamaForCausalLM

from rollout.engines.torch.decoders import ModelCacheDecoder, UncachedDecoder
from rollout.engines.torch.shared_prompt_decoder import SharedPromptDecoder
from rollout.engines.torch.torch_rollout import TorchRollout
from rollout.interface import Request, Sampling
from rollout.logprobs import chunked_head
from rollout.logprobs.path_selection import PACKED_MODEL_TYPES, choose_logprob_path
from sharding import UserError
from tests import plain, tiny

PLAIN = ["bloom", "gpt_oss", "lfm2", "mamba"]
KINDS = [*sorted(PACKED_MODEL_TYPES), *PLAIN]


def assert_parity(model, truth, groups, request="auto", **options):
    """Log-probs and gradients against `truth`, a copy that the library never touches. Returns the path taken."""
    expected = plain.group_logps(truth, groups, 0.7)
    signs = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    policy = tiny.prepared(model, **options)
    with choose_logprob_path(policy, max(group.length for group in groups), request) as path:
        found = path(policy, groups, 0.7).logps
        gradient = plain.gradient(model, found @ signs)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert plain.relative_error(gradient, plain.gradient(truth, expected @ signs)) < 1e-4
    return path


def assert_sampling(model, truth, prompts):
    """Greedy tokens against `generate`, and sampled log-probs against a plain pass. Returns the decoder taken."""
    policy = tiny.prepared(model)
    with choose_logprob_path(policy, 40) as _:
        rollout = TorchRollout(tiny.setup_of(policy, max_sequences_in_flight=16, max_tokens_per_microbatch=14))
        results = rollout.generate([Request(p, [1, None, 2, 3], 12) for p in prompts], Sampling(temperature=0.7))
    for prompt, completions in zip(prompts, results, strict=True):
        ids = torch.tensor([prompt])
        generated = truth.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=12)
        assert completions[1].ids == generated[0, len(prompt) :].tolist()
        for completion in completions:
            expected = plain.logps(truth, prompt, completion.ids, 0.7)
            assert completion.sampling_logps == pytest.approx(expected.tolist(), rel=1e-4, abs=1e-4)
    return rollout.decoding.decoder_class


@pytest.mark.parametrize("kind", KINDS)
def test_log_probs_and_gradients_match_a_plain_forward(kind, monkeypatch):
    monkeypatch.setattr(chunked_head, "CHUNK_LOGITS", 7 * tiny.VOCABULARY)
    path = assert_parity(tiny.make_model(kind), tiny.make_model(kind, attention="eager"), tiny.random_groups())
    assert path.layout == ("padded" if kind in PLAIN else "packed")
    assert path.head is not None


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_equals_generate_and_sampled_log_probs_are_the_models(kind):
    prompts = [group.prompt_ids for group in tiny.random_groups()]
    decoder = assert_sampling(tiny.make_model(kind), tiny.make_model(kind, attention="eager"), prompts)
    assert decoder is (ModelCacheDecoder if kind in PLAIN else SharedPromptDecoder)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "opt", "mixtral", "lfm2"])
def test_gradient_checkpointing_with_use_cache_gives_the_same_gradient(kind):
    model, calls = tiny.make_model(kind, use_cache=True).train(), []
    layer = next(
        module for name, module in model.named_modules() if name.endswith((".0.conv", ".0.self_attn", ".0.attn"))
    )
    layer.register_forward_pre_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    assert_parity(model, tiny.make_model(kind, attention="eager"), tiny.random_groups(), gradient_checkpointing=True)
    assert sum(calls) == 2  # once forward, and once recomputed


def test_the_plain_path_keeps_an_attention_cap_that_a_short_probe_would_not_notice():
    model = tiny.make_model("gemma2", attn_logit_softcapping=500.0)
    own = model.config._attn_implementation  # sdpa, wherever transformers allows it for Gemma 2
    with choose_logprob_path(tiny.prepared(model), 40, "plain") as path:
        assert (path.layout, model.config._attn_implementation) == ("padded", "eager")
    assert model.config._attn_implementation == own


def test_a_model_without_a_usable_cache_is_sampled_without_one():
    class Forgetful(LlamaForCausalLM):
        def forward(self, input_ids, past_key_values=None, **options):
            return super().forward(input_ids, **options)

    model = Forgetful(tiny.make_config())
    truth = tiny.make_model()
    model.load_state_dict(truth.state_dict())
    assert assert_sampling(model, truth, [[5, 6, 7], [9]]) is UncachedDecoder


def changed(change, **config):
    """Two copies of a Llama after `change(model)`, so that it passes for a known architecture."""
    models = [tiny.make_model(attention=attention, **config) for attention in (None, "eager")]
    for model in models:
        change(model)
    return models


def test_a_faint_recurrence_is_found(caplog):
    def leak(model):
        model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 1e-9 * output.cumsum(1))

    caplog.set_level("INFO")
    assert assert_parity(*changed(leak), tiny.random_groups()).layout == "padded"
    assert "carry state" in caplog.text


def test_positions_taken_from_the_row_are_found_in_a_barely_trained_model():
    def own_positions(model):
        def hook(_, __, output):
            return output + 1e-3 * torch.arange(output.shape[1])[:, None].sin()

        model.model.embed_tokens.register_forward_hook(hook)

    assert assert_parity(*changed(own_positions, initializer_range=0.02), tiny.random_groups()).layout == "padded"


def test_an_unknown_change_to_large_logits_is_found():
    def clip(model):
        def hook(_, __, output):
            output.logits = output.logits.clamp(min=-50)

        model.register_forward_hook(hook)

    assert assert_parity(*changed(clip), tiny.random_groups()).head is None


def test_an_unknown_class_is_not_packed_on_the_word_of_a_short_probe():
    class OddWhenLong(LlamaForCausalLM):
        def __init__(self, config):
            torch.manual_seed(0)
            super().__init__(config)
            self.model.norm.register_forward_hook(lambda _, __, x: x * (1 + (torch.arange(x.shape[1]) > 20)[:, None]))

    models = [OddWhenLong(tiny.make_config()) for _ in range(2)]
    assert assert_parity(*models, tiny.random_groups()).layout == "padded"


def test_packing_can_be_asked_for_and_is_refused_where_it_is_wrong():
    models = [tiny.make_model("olmo", attention=attention) for attention in (None, "eager")]
    assert assert_parity(*models, tiny.random_groups(), "packed").layout == "packed"
    with pytest.raises(UserError, match="cannot take the packed path"):
        assert_parity(tiny.make_model("lfm2"), tiny.make_model("lfm2"), tiny.random_groups(), "packed")


def test_a_model_that_looks_ahead_is_refused():
    with pytest.raises(UserError, match="causal"), choose_logprob_path(tiny.prepared(tiny.make_model("bert")), 40):
        pass


@pytest.mark.parametrize(("switch", "layout"), [(16, "single"), (64, "packed")])
def test_long_rope_is_exact_on_both_sides_of_its_switch(switch, layout):
    def make():
        factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
        rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": switch, **factors}
        return tiny.make_model("phi3", rope_parameters=rope, original_max_position_embeddings=switch)

    assert assert_parity(make(), make(), tiny.random_groups()).layout == layout

    prompt, policy = tiny.random_groups()[0].prompt_ids, tiny.prepared(make())
    with choose_logprob_path(policy, 25):
        [[sample]] = TorchRollout(tiny.setup_of(policy, ())).generate([Request(prompt, [0], 12)], Sampling())
    truth = make()
    for index, token in enumerate(sample.ids):
        expected = truth(torch.tensor([prompt + sample.ids[:index]])).logits[0, -1].log_softmax(-1)[token]
        assert sample.sampling_logps[index] == pytest.approx(expected.item(), abs=1e-4)


def test_a_packed_model_still_serves_ordinary_calls():
    model, ids = tiny.make_model("gemma2"), torch.tensor([[0, 0, 5, 6, 7, 8, 9], [3, 4, 5, 6, 7, 8, 9]])
    options = {"attention_mask": ids != 0, "max_new_tokens": 6, "do_sample": False}
    with choose_logprob_path(tiny.prepared(model), 40):
        found = model.generate(ids, **options)
    assert found.tolist() == tiny.make_model("gemma2", attention="eager").generate(ids, **options).tolist()
