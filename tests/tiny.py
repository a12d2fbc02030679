"""Tiny random models, a tokenizer for them, and rows."""

import random
from types import SimpleNamespace

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from rollout import Completion, Group, Sampling, Setup
from rollout.options import RolloutOptions
from sharding.backends.replicated import Replicated
from sharding.distributed.ranks import Ranks
from sharding.options import SharderOptions

VOCABULARY = 320
PAD, BOS, EOS = 0, 1, 2
END_TOKENS = [EOS, *range(100, 140)]  # so many that random samples stop at all lengths
WINDOW = 5
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "initializer_range": 0.3,  # at the default 0.02, position and mask bugs stay under the tolerance
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SPECIAL = {
    "bloom": {},  # ALiBi
    "cohere": {"logit_scale": 0.3},
    "cohere2": _MIXED,
    "gemma2": _MIXED | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 5},
    "gemma3_text": _MIXED | {"query_pre_attn_scalar": 5},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_oss": _MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},  # attention sinks
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.5, "embedding_multiplier": 2.0},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
    "mistral": {"sliding_window": WINDOW},
    "mixtral": {"num_local_experts": 4, "sliding_window": WINDOW, "router_jitter_noise": 0.1},
    "olmo3": _MIXED,
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.3},
    "phi3": {"sliding_window": WINDOW},
    "qwen2": _MIXED | {"use_sliding_window": True},
    "qwen2_moe": _EXPERTS
    | _MIXED
    | {"num_experts": 4, "shared_expert_intermediate_size": 16, "use_sliding_window": True},
    "qwen3": _MIXED | {"use_sliding_window": True},
    "qwen3_moe": _EXPERTS | {"num_experts": 4, "sliding_window": WINDOW, "use_sliding_window": True},
    "smollm3": {"no_rope_layers": [1, 0]},
    "starcoder2": {"sliding_window": WINDOW},
}


def make_config(kind="llama", **overrides):
    if kind == "gemma3":  # the text model inside its image-text wrapper
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        text = _COMMON | _SPECIAL["gemma3_text"]
        return AutoConfig.for_model(kind, text_config=text, vision_config=vision, initializer_range=0.3)
    return AutoConfig.for_model(kind, **_COMMON | _SPECIAL.get(kind, {}) | overrides)


def make_model(kind="llama", seed=0, attention=None, **overrides):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(make_config(kind, **overrides), attn_implementation=attention)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("bias"):  # they start at 0, where leaving one out would not show
                weight.normal_(std=0.1)
    model.generation_config.eos_token_id = END_TOKENS
    return model.eval()


def make_tokenizer(template=TEMPLATE):
    """Byte-level, with a few merges. It adds BOS, and so does its chat template."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(["The answer is yes", "The answer is no", "What is user", "assistant"] * 3, trainer)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=template
    )


def prepared(model, use_cpu=True, **options):
    """The model as the policy of a Sharder."""
    sharder = Replicated(SharderOptions(**options), Ranks(use_cpu))
    sharder.load_policy(model)
    return sharder.policy


def setup_of(policy, end_tokens=END_TOKENS, **options):
    """For a Rollout that needs nothing but the prepared model."""
    return Setup(
        sharder=SimpleNamespace(policy=policy),
        config=policy.lm.config,
        options=RolloutOptions(**options),
        sampling=Sampling(),
        longest=64,
        output_dir=None,
        end_tokens=end_tokens,
    )


def random_groups(shapes=((13, (9, 1, 4)), (2, (12, 7)), (1, (3,))), seed=0):
    """A group for each (prompt length, completion lengths)."""
    stream = random.Random(seed)

    def tokens(count):
        return [stream.randrange(3, VOCABULARY) for _ in range(count)]

    return [Group(tokens(prompt), [Completion(tokens(n)) for n in lengths]) for prompt, lengths in shapes]


def spread_reward(completion_ids, **_):
    """Differs between almost any two samples."""
    return [sum(ids) % 17 / 17 for ids in completion_ids]


def listed_reward(*values):
    """A reward that gives each group these values in turn."""

    def listed(completions):
        return list(values) * (len(completions) // len(values))

    return listed


QUESTIONS = [{"prompt": f"What is {'1 + ' * n}{n}?", "answer": 2 * n} for n in range(6)]
PAIRS = [
    {"prompt": row["prompt"], "chosen": "The answer is " + "y" * (n + 1), "rejected": "no" * (6 - n)}
    for n, row in enumerate(QUESTIONS)
]
