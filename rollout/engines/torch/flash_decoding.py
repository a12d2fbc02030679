"""A decode step's attention as Triton kernels, by Flash-Decoding: long keys are split, so that a few rows fill a GPU.

The first kernel attends to each split of each completion and of each prompt. A prompt's split is read once for all the
rows that share it. The second kernel merges a row's partial results by their log-sum-exps.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.attention_hook import AttentionScaling
from rollout.engines.torch.kv_cache import DecodeBatch

KEYS_PER_BLOCK = 64
MAX_SPLITS = 16  # of a prompt, and of a completion
WANTED_PROGRAMS = 1024  # for the prompts, and for the completions: several for each multiprocessor
WARPS = 4
STAGES = 2
MERGE_WARPS = 2


def attend(batch: DecodeBatch, query: Tensor, keys: Tensor, values: Tensor, scaling: AttentionScaling) -> Tensor:
    """Causal attention, with the arguments and the result of a `DecodeKernel`."""
    rows, key_heads, queries_per_row, dim = query.shape
    groups = len(batch.group_ends)
    block_queries = max(16, triton.next_power_of_2(queries_per_row))  # a matmul takes at least 16
    block_dim = max(16, triton.next_power_of_2(dim))
    tiles_per_group = triton.cdiv(batch.group_size * queries_per_row, block_queries)
    prompt_splits = _splits(groups * tiles_per_group * key_heads, batch.capacity.prompt_tokens)
    completion_splits = _splits(rows * key_heads, batch.capacity.completion_tokens)
    prompt_programs = groups * tiles_per_group * prompt_splits
    splits = completion_splits + prompt_splits

    partial_outputs = query.new_empty(rows, key_heads, queries_per_row, splits, dim, dtype=torch.float32)
    logsumexps = query.new_empty(rows, key_heads, queries_per_row, splits, dtype=torch.float32)
    _split_kernel[key_heads, prompt_programs + rows * completion_splits](
        query,
        keys,
        values,
        partial_outputs,
        logsumexps,
        batch.group_ends,
        batch.group_prompt_starts,
        batch.group_prompt_lengths,
        batch.completion_starts,
        batch.completion_lengths,
        prompt_programs,
        tiles_per_group,
        prompt_splits,
        completion_splits,
        scaling.scale,
        SOFTCAP=scaling.softcap or 0,
        KEY_HEADS=key_heads,
        QUERIES_PER_ROW=queries_per_row,
        DIM=dim,
        BLOCK_QUERIES=block_queries,
        BLOCK_KEYS=KEYS_PER_BLOCK,
        BLOCK_DIM=block_dim,
        num_warps=WARPS,
        num_stages=STAGES,
    )
    output = torch.empty_like(query)
    _merge_kernel[rows, key_heads * queries_per_row](
        partial_outputs,
        logsumexps,
        output,
        batch.is_real,
        prompt_splits,
        completion_splits,
        DIM=dim,
        BLOCK_SPLITS=2 * MAX_SPLITS,
        BLOCK_DIM=block_dim,
        num_warps=MERGE_WARPS,
    )
    return output


def _splits(unsplit_programs: int, most_keys: int) -> int:
    return min(MAX_SPLITS, triton.cdiv(WANTED_PROGRAMS, unsplit_programs), triton.cdiv(most_keys, KEYS_PER_BLOCK))


# What depends on the batch's size is not specialized on, so that nothing is compiled while a CUDA graph is recorded.
@triton.jit(
    do_not_specialize=[
        "group_ends_ptr",
        "prompt_starts_ptr",
        "prompt_lengths_ptr",
        "completion_starts_ptr",
        "completion_lengths_ptr",
        "prompt_programs",
        "tiles_per_group",
        "prompt_splits",
        "completion_splits",
    ]
)
def _split_kernel(
    query_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    partial_outputs_ptr: tl.tensor,
    logsumexps_ptr: tl.tensor,
    group_ends_ptr: tl.tensor,
    prompt_starts_ptr: tl.tensor,
    prompt_lengths_ptr: tl.tensor,
    completion_starts_ptr: tl.tensor,
    completion_lengths_ptr: tl.tensor,
    prompt_programs: int,
    tiles_per_group: int,
    prompt_splits: int,
    completion_splits: int,
    scale: float,
    SOFTCAP: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    QUERIES_PER_ROW: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """One key head's attention of a tile of queries over one split. That head's queries are numbered row by row."""
    head = tl.program_id(0)
    program = tl.program_id(1)
    if program < prompt_programs:
        tile = program // prompt_splits % tiles_per_group
        group = program // prompt_splits // tiles_per_group
        first_row = tl.load(group_ends_ptr + group - 1, group > 0, other=0).to(tl.int32)
        first_query = first_row * QUERIES_PER_ROW + tile * BLOCK_QUERIES
        query_stop = tl.load(group_ends_ptr + group).to(tl.int32) * QUERIES_PER_ROW
        slot_start = tl.load(prompt_starts_ptr + group)
        key_count = tl.load(prompt_lengths_ptr + group).to(tl.int32)
        split_count = prompt_splits
        split = program % prompt_splits
        result_index = completion_splits + split
    else:
        row = (program - prompt_programs) // completion_splits
        first_query = row * QUERIES_PER_ROW
        query_stop = first_query + QUERIES_PER_ROW
        slot_start = tl.load(completion_starts_ptr + row)
        key_count = tl.load(completion_lengths_ptr + row).to(tl.int32) + 1  # with this step's token
        split_count = completion_splits
        split = (program - prompt_programs) % completion_splits
        result_index = split
    if first_query >= query_stop:
        return

    queries = first_query + tl.arange(0, BLOCK_QUERIES)
    is_query = queries < query_stop
    query_indices = (queries // QUERIES_PER_ROW * KEY_HEADS + head) * QUERIES_PER_ROW + queries % QUERIES_PER_ROW
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    query = tl.load(query_ptr + query_indices[:, None] * DIM + dims, is_query[:, None] & (dims < DIM), other=0)

    keys_per_split = tl.cdiv(key_count, split_count * BLOCK_KEYS) * BLOCK_KEYS
    first_key = split * keys_per_split
    key_stop = tl.minimum(first_key + keys_per_split, key_count)
    largest = tl.full((BLOCK_QUERIES,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_QUERIES,), tl.float32)
    output = tl.zeros((BLOCK_QUERIES, BLOCK_DIM), tl.float32)
    for block_start in range(first_key, key_stop, BLOCK_KEYS):
        tokens = block_start + tl.arange(0, BLOCK_KEYS)
        offsets = ((slot_start + tokens[:, None]) * KEY_HEADS + head) * DIM + dims
        is_written = (tokens[:, None] < key_stop) & (dims < DIM)
        keys = tl.load(keys_ptr + offsets, is_written, other=0)
        values = tl.load(values_ptr + offsets, is_written, other=0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale  # [queries, keys], in float32
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)  # tanh
        scores = tl.where(tokens[None, :] < key_stop, scores, float("-inf"))

        new_largest = tl.maximum(largest, tl.max(scores, 1))
        rescale = tl.exp(largest - new_largest)
        largest = new_largest
        weights = tl.exp(scores - largest[:, None])
        total = rescale * total + tl.sum(weights, 1)
        output = tl.dot(weights.to(values.dtype), values, rescale[:, None] * output, input_precision="ieee")

    results = query_indices.to(tl.int64) * (completion_splits + prompt_splits) + result_index
    if first_key < key_stop:
        tl.store(logsumexps_ptr + results, largest + tl.log(total), is_query)
        is_output = is_query[:, None] & (dims < DIM)
        tl.store(partial_outputs_ptr + results[:, None] * DIM + dims, output / total[:, None], is_output)
    else:
        tl.store(logsumexps_ptr + results, float("-inf"), is_query)


@triton.jit(do_not_specialize=["is_real_ptr", "prompt_splits", "completion_splits"])
def _merge_kernel(
    partial_outputs_ptr: tl.tensor,
    logsumexps_ptr: tl.tensor,
    output_ptr: tl.tensor,
    is_real_ptr: tl.tensor,
    prompt_splits: int,
    completion_splits: int,
    DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """One query's output. A split without keys has written no output, and a padding row has no prompt."""
    row = tl.program_id(0)
    query_index = row.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    splits = tl.arange(0, BLOCK_SPLITS)
    results = query_index * (completion_splits + prompt_splits) + splits
    is_written = splits < completion_splits + prompt_splits * tl.load(is_real_ptr + row)
    logsumexps = tl.load(logsumexps_ptr + results, is_written, other=float("-inf"))
    weights = tl.exp(logsumexps - tl.max(logsumexps))

    dims = tl.arange(0, BLOCK_DIM)
    has_output = (logsumexps != float("-inf"))[:, None] & (dims < DIM)[None, :]
    outputs = tl.load(partial_outputs_ptr + results[:, None] * DIM + dims[None, :], has_output, other=0)
    output = tl.sum(weights[:, None] * outputs, 0) / tl.sum(weights)
    tl.store(output_ptr + query_index * DIM + dims, output, dims < DIM)
