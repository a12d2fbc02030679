"""`--generation_kwargs`, and the stop strings that it gives."""

from dataclasses import dataclass, replace

import pytest
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from algos import GRPO, Evaluate, UserError, flag
from rollout import Request, Sampling, StopStrings
from rollout.engines.torch.torch_rollout import TorchRollout
from tests import tiny


def kept_text(tokenizer, strings, text):
    ids = tokenizer.encode(text, add_special_tokens=False)
    length = StopStrings(strings, tokenizer).length(ids)
    return length and tokenizer.decode(ids[:length])


@pytest.mark.parametrize(
    ("strings", "text", "expected"),
    [
        (["</a>"], "x</a>y</a>", "x</a>"),
        (["ans"], "The answer is", "The answer"),  # which is one token
        (["no", "is"], "It is no", "It is"),
        (["é🙂"], "éé🙂🙂", "éé🙂"),
        (["<s>"], "a<s>b", "a<s>"),
        (["ab"], "b a b", None),
    ],
)
def test_a_sample_ends_with_the_token_that_completes_a_stop_string(tokenizer, strings, text, expected):
    assert kept_text(tokenizer, strings, text) == expected


def test_sentencepieces_first_space_and_stray_bytes():
    vocabulary = {"<unk>": 0, "▁a": 1, "▁Q": 2, ":": 3, "<0x0A>": 4, "<0xE2>": 5}
    core = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    stop_strings = StopStrings([" Q:"], PreTrainedTokenizerFast(tokenizer_object=core))
    assert stop_strings.length([2, 3, 1]) == 2
    assert stop_strings.length([4, 5, 2, 3, 1]) == 4
    assert stop_strings.length([999, 2, 3]) == 3  # a model's vocabulary may be larger than its tokenizer's


def test_a_sample_does_not_stop_inside_a_character():
    [(spelling, _)] = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str("。中")
    core = Tokenizer(models.WordLevel({"a": 0, spelling[:4]: 1, spelling[4:]: 2}, "a"))  # 1 has a byte of 中
    core.decoder = decoders.ByteLevel()
    assert StopStrings(["。"], PreTrainedTokenizerFast(tokenizer_object=core)).length([0, 1, 2, 0]) == 3


def sampled(run, algorithm, **flags):
    """The ids and the text of each sample, and the run."""
    seen = []

    def reward(completions, completion_ids):
        seen.extend(zip(completion_ids, completions, strict=True))
        return tiny.spread_reward(completion_ids)

    result = run(algorithm, reward_funcs=[reward], max_completion_length=12, **flags)
    return seen[:24], result


@pytest.mark.parametrize("rollout", ["torch", "examples.engine:SecondCopy"])
def test_a_run_trains_on_samples_up_to_their_stop(run, tokenizer, rollout):
    whole, _ = sampled(run, GRPO(), rollout=rollout)
    token = next(ids[1] for ids, _ in whole if len(ids) > 4)
    strings = list("aeiost")
    algorithm = GRPO(generation_kwargs={"stop": strings, "stop_token_ids": [token]}, mask_truncated_completions=True)
    stopped, result = sampled(run, algorithm, rollout=rollout)

    def has_ended(ids):
        is_end_token = ids[-1] in (token, *tiny.END_TOKENS)
        return is_end_token or any(string in tokenizer.decode(ids) for string in strings)

    expected = [next((ids[:n] for n in range(1, len(ids)) if has_ended(ids[:n])), ids) for ids, _ in whole]
    assert [ids for ids, _ in stopped] == expected != [ids for ids, _ in whole]
    at_string = [(ids, text) for ids, text in stopped if ids[-1] not in (token, *tiny.END_TOKENS) and has_ended(ids)]
    assert at_string
    assert all(text == tokenizer.decode(ids, skip_special_tokens=True) for ids, text in at_string)
    clipped = sum(not has_ended(ids) for ids in expected) / len(expected)
    assert result.metrics[-1]["completions/clipped_ratio"] == pytest.approx(clipped)
    assert token not in result.model.generation_config.eos_token_id
    config = yaml.safe_load((result.output_dir / "config.yaml").read_text())
    assert config["generation_kwargs"]["stop"] == strings


def test_the_built_in_rollout_decodes_no_further_than_a_stop_string(tokenizer):
    stop_strings = StopStrings(list("aeiost"), tokenizer)
    setup = replace(tiny.setup_of(tiny.prepared(tiny.make_model()), end_tokens=[]), stop_strings=stop_strings)
    [samples] = TorchRollout(setup).generate([Request([5, 6, 7], [1, 2, 3, 4], 60)], Sampling())
    assert [len(sample.ids) for sample in samples] == [stop_strings.length(sample.ids) for sample in samples]


def test_generation_kwargs_replace_the_sampling_flags():
    kwargs = '{"temperature": 0.5, "top_k": -1, "top_p": 0.9, "max_new_tokens": 7, "do_sample": true, "min_p": null}'
    with pytest.warns(UserWarning, match="changes --top_k from 5 to 0"):
        algorithm = GRPO(generation_kwargs=kwargs, top_k=5)
    assert algorithm.sampling == GRPO(temperature=0.5, top_p=0.9).sampling
    assert (algorithm.temperature, algorithm.max_completion_length) == (0.5, 7)
    assert Evaluate(generation_kwargs={"temperature": 0}).samples_in_evaluation == 1


def test_a_subclass_keeps_its_own_generation_flags():
    @dataclass(kw_only=True)
    class Own(GRPO):
        generation_settings: str = flag("mine", "Its own")
        generation_kwargs: dict | None = flag(None, "Its own")

        def advantages(self, group):
            return [self.generation_kwargs["temperature"]] * len(group.rewards)

    with pytest.warns(UserWarning, match="has its own `generation_kwargs`"):
        assert Own(generation_kwargs={"temperature": 0.5}).sampling.temperature == 1


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"suppress_tokens": [1], "stops": "a"}, "'suppress_tokens' is not a setting.*'stops' is not.*mean stop\\?"),
        ({"num_beams": 4}, "num_beams is always 1"),
        ({"stop": ["a", ""]}, "none of them empty"),
        ({"eos_token_id": "</s>"}, "must be a token id"),
        ({"top_p": 2}, "In --generation_kwargs, top_p must be at most 1"),
        ({"max_tokens": 2, "max_new_tokens": 3}, "differ"),
        ({"stop_token_ids": [320]}, "has no token 320"),
    ],
)
def test_what_the_rollouts_do_not_share_is_refused_by_name(run, kwargs, message):
    with pytest.raises(UserError, match=message):
        run(GRPO(generation_kwargs=kwargs))
