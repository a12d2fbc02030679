"""The matrix work that a step cannot avoid, and the rate at which this machine multiplies matrices."""

from __future__ import annotations

import time

from benchmarks.speed.episodes import between_turns
from benchmarks.speed.workloads import Job


def matrix_rate(device: str) -> float:
    """FLOP/s in the best of 20 square matmuls, in the dtype that the trainers compute in and by either library."""
    import torch

    from sharding.cpu.onednn_linear import onednn_is_faster, onednn_matmul

    size, dtype = (2048, torch.float32) if device == "cpu" else (8192, torch.bfloat16)
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    seconds = []
    for multiply in [torch.mm, onednn_matmul if device == "cpu" and onednn_is_faster() else torch.mm] * 10:
        started = time.perf_counter()
        multiply(matrix, matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def matrix_work(job: Job, tokens: list[int], passes: int | None = None) -> list[float]:
    """FLOP in each step's linear layers, if every prompt, and the start that they all share, is computed once.

    `tokens` are each step's, with the prompt counted for each completion. `passes` over them are by default those of
    a whole step. An environment's tokens are not in `tokens`, and need no LM head.
    """
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    from rollout.logprobs.packed import shared_prefix

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job.model))
    head = model.get_output_embeddings().weight.numel()
    body = model.num_parameters(exclude_embeddings=True) - head * (not model.config.tie_word_embeddings)
    tokenizer, work = AutoTokenizer.from_pretrained(job.model), []
    if passes is None:
        passes = {"sft": 3, "dpo": 4}.get(job.algorithm, 5)  # sampling, reference, forward, and backward, which is two
    completions = job.settings.get("num_generations", 1 if job.algorithm == "sft" else 2)
    for step, total in enumerate(tokens):
        rows = job.rows[step * job.prompts :][: job.prompts]
        prompts = [tokenizer.apply_chat_template(r["prompt"], add_generation_prompt=True)["input_ids"] for r in rows]
        asked = sum(map(len, prompts))
        answered = total - asked * completions
        asked -= shared_prefix(prompts) * (len(prompts) - 1)
        observations = [text for row in rows for text in row.get("observations", [])]
        observed = completions * sum(len(between_turns(text, tokenizer)) for text in observations)
        work.append(2 * passes * (body * (asked + answered + observed) + head * answered))
    return work
