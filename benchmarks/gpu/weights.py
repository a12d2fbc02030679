"""Random Qwen3 weights whose samples end at about geometric lengths, in any trainer.

Every embedding has the same large value in one hidden dimension. It dominates the hidden state's norm, so it is about
the same after the final norm whatever the text. The head's row for the end token reads that dimension more strongly
than the other rows do, and the final norm's weight there sets by how much the end token's logit is raised.
"""

from __future__ import annotations

import math
from dataclasses import asdict

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel, Qwen3Config

from benchmarks.gpu.workloads import Shape

CONSTANT = 0  # the hidden dimension


@torch.no_grad()
def make_model(shape: Shape, end_token: int, pad_token: int, device: str) -> PreTrainedModel:
    """In bf16, on `device`."""
    sizes = asdict(shape)
    del sizes["name"], sizes["mean_length"]
    config = Qwen3Config(
        **sizes,
        max_position_embeddings=40_960,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        eos_token_id=end_token,
        pad_token_id=pad_token,
    )
    torch.manual_seed(0)
    with torch.device(device):
        lm = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    _initialize(lm, end_token)
    _calibrate(lm, end_token, shape.mean_length)
    return lm


@torch.no_grad()
def end_probability(lm: PreTrainedModel, end_token: int) -> Tensor:
    """[rows, positions], after random tokens, which are what the model samples."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(end_token + 1, lm.config.vocab_size, (4, 256), generator=generator)
    logits = lm(ids.to(lm.device), use_cache=False).logits
    return logits.float().softmax(-1)[..., end_token]


def _initialize(lm: PreTrainedModel, end_token: int) -> None:
    """The hidden state is of order 1, so that a few optimizer steps hardly move the lengths."""
    width = lm.config.hidden_size
    for layer in lm.model.layers:
        for linear in layer.modules():
            if isinstance(linear, nn.Linear):
                linear.weight.normal_(std=linear.in_features**-0.5)
        for output in (layer.self_attn.o_proj, layer.mlp.down_proj):  # together they add less than the embedding
            output.weight.mul_(0.5 / math.sqrt(2 * len(lm.model.layers)))
            output.weight[CONSTANT] = 0

    level = 2 * math.sqrt(width)  # twice the norm of the other dimensions
    for table in (lm.get_input_embeddings().weight, lm.get_output_embeddings().weight):
        table.normal_()
        table[:, CONSTANT] = level
        table[end_token] = 0
        table[end_token, CONSTANT] = 2 * level

    # The signs keep a tied head from favouring the token that it has just read. The size gives logits of order 1.
    norm = lm.model.norm.weight
    norm.copy_(torch.randn_like(norm).sign() * 2 / math.sqrt(width))


def _calibrate(lm: PreTrainedModel, end_token: int, mean_length: int) -> None:
    """The log-odds of ending are about linear in the final norm's weight, so two points give the slope."""
    norm = lm.model.norm.weight

    def log_odds(weight: float) -> float:
        norm[CONSTANT] = weight
        return float(end_probability(lm, end_token).mean().logit())

    wanted = -math.log(mean_length - 1)
    weight = 2 / lm.config.hidden_size
    slope = (log_odds(weight) - log_odds(0.0)) / weight
    for _ in range(2):
        weight += (wanted - log_odds(weight)) / slope
    norm[CONSTANT] = weight
