"""Sequence classifiers as rewards."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from algos import GRPO, train
from rewards import EpisodeInput, RewardInput, Scorer
from sharding import UserError
from sharding.backends.replicated import Replicated
from sharding.distributed.ranks import Ranks
from sharding.options import SharderOptions
from tests import plain, tiny
from tests.sharding.layouts import SPLIT, deepspeed_json

OTHER_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}|{% endfor %}"
TOOL_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ m.tool_calls or '' }}|{% endfor %}"
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}


@pytest.fixture
def judge(tmp_path):
    def judge(kind, template=None, **overrides):
        torch.manual_seed(0)
        sizes = {"vocab_size": tiny.VOCABULARY, "dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 2}
        encoder = AutoConfig.for_model("distilbert", **sizes, initializer_range=0.3, **overrides)
        config = encoder if kind == "distilbert" else tiny.make_config(kind, num_labels=1, **overrides)
        model, tokenizer = AutoModelForSequenceClassification.from_config(config), tiny.make_tokenizer(template)
        for part in (model, tokenizer):
            part.save_pretrained(tmp_path / "judge")
        return str(tmp_path / "judge"), model.eval(), tokenizer

    return judge


@pytest.mark.parametrize("pad", [tiny.PAD, None])
def test_a_decoder_scores_with_its_own_template_as_it_does_each_text_alone(run, judge, pad):
    folder, model, tokenizer = judge("llama", OTHER_TEMPLATE, pad_token_id=pad)
    for sample in run(GRPO(), reward_funcs=[folder, tiny.spread_reward], max_tokens_per_microbatch=300).samples:
        ids = tokenizer.encode(f"user: {sample['prompt']}|assistant: {sample['completion']}|", add_special_tokens=False)
        assert sample["rewards"]["judge"] == pytest.approx(model(torch.tensor([ids])).logits.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (TOOL_TEMPLATE, f"user: Q|assistant: {[CALL]}|tool: 2|assistant: A|"),
        (OTHER_TEMPLATE, 'user: Q|assistant: {"name": "f", "arguments": {"x": 1}}|user: 2|assistant: A|'),
        (None, 'Q\n{"name": "f", "arguments": {"x": 1}}\n2\nA'),
    ],
)
def test_a_model_reads_a_whole_episode_with_its_tool_calls(judge, template, text):
    folder, model, tokenizer = judge("llama", template)
    messages = [
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "name": "f", "content": "2"},
        {"role": "assistant", "content": "A"},
    ]
    episode = EpisodeInput([{"role": "user", "content": "Q"}], messages, {})
    with Scorer([folder]) as scorer:
        scorer.attach(Replicated(SharderOptions(), Ranks(True)))
        [[score]] = scorer.score([RewardInput("", {}, ["unused"], [[3]], episodes=[episode])]).by_row
    ids = tokenizer.encode(text, add_special_tokens=template is None)
    assert score.reward == pytest.approx(model(torch.tensor([ids])).logits.item(), abs=1e-4)


@pytest.mark.parametrize(("label", "index"), [(None, 1), ("negative", 0)])
def test_a_classifier_gives_its_good_labels_probability_for_the_texts_end(run, judge, label, index):
    folder, model, tokenizer = judge("distilbert", id2label={0: "NEGATIVE", 1: "POSITIVE"}, max_position_embeddings=16)
    found = run(GRPO(), reward_funcs=[folder], reward_model_label=label)
    for sample in found.samples:
        ids = [tiny.BOS, *tokenizer.encode(sample["prompt"] + sample["completion"])[1:][-15:]]
        assert sample["reward"] == pytest.approx(
            model(torch.tensor([ids])).logits.softmax(-1)[0, index].item(), abs=1e-5
        )
    assert 0 < found.metrics[0]["rewards/judge/truncated_ratio"] < 1


@pytest.mark.parametrize("gather", [True, False])
@pytest.mark.parametrize("sharding", SPLIT)
def test_a_sharded_model_scores_as_a_whole_one(two_ranks, judge, model_dir, tmp_path, sharding, gather):
    settings = {"model": model_dir, "dataset": tiny.QUESTIONS[:3], "reward_funcs": [judge("distilbert")[0]]}
    settings |= {"max_steps": 1, "max_tokens_per_microbatch": 60, "use_cpu": True, "gather_for_generation": gather}
    algorithm = GRPO(num_generations=3, max_completion_length=5)
    train(algorithm, output_dir=tmp_path / "alone", **settings)
    settings |= {"sharding": sharding, "deepspeed": deepspeed_json(tmp_path, 3) if sharding == "zero3" else None}
    two_ranks(lambda: train(algorithm, output_dir=tmp_path / "ranks", **settings).metrics)
    alone, ranks = (
        [s["reward"] for s in plain.read_lines(tmp_path / x / "completions.jsonl")] for x in ("alone", "ranks")
    )
    assert ranks == pytest.approx(alone, abs=1e-5)


def test_what_is_no_usable_classifier_is_refused(run, judge, model_dir):
    with pytest.raises(UserError, match="is a LlamaForCausalLM"):
        run(GRPO(), reward_funcs=[model_dir])
    with pytest.raises(UserError, match=r"joy, anger\. Name the good one"):
        run(GRPO(), reward_funcs=[judge("distilbert", id2label={0: "joy", 1: "anger"})[0]])
