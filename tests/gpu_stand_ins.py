"""What lets a CPU run the GPU's code: FlashAttention's two operators in plain torch, and a trace for a CUDA graph.
Copies on the side stream happen as late as they may, to host memory that torch's profiler does not count.

They show that the library's lengths, offsets and merges are right. Only a GPU shows that its kernels agree with them.
"""

from functools import cache
from itertools import pairwise

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from algos.setup import memory_planner
from rollout.engines.torch import cuda_graphs, extend_attention
from rollout.engines.torch import decode_attention as decode_kernels
from rollout.logprobs import packed_attention
from sharding.activations import copy_stream

keys_read = []  # by each call of the forward operator


def _sequences(query_starts, key_starts, most_queries, most_keys, key_counts=None):
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert len(query_starts) == len(key_starts)
    counts = key_starts.diff() if key_counts is None else key_counts
    assert counts.dtype == torch.int32
    starts = key_starts.tolist()[:-1]
    for (first, last), start, count in zip(pairwise(query_starts.tolist()), starts, counts.tolist(), strict=True):
        assert 0 <= last - first <= most_queries
        assert 0 <= count <= most_keys
        if last > first:
            yield slice(first, last), slice(start, start + count)


def _probabilities(query, key, scale, causal, window):
    """[heads, queries, keys], and the log-sum-exp. The last query goes with the last key."""
    key = key.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
    scores = scale * torch.einsum("qhd,khd->hqk", query.float(), key.float())
    behind = torch.arange(len(query))[:, None] + len(key) - len(query) - torch.arange(len(key))
    if causal:
        scores = scores.masked_fill(behind < 0, -torch.inf)
    if window is not None:
        scores = scores.masked_fill(behind > window, -torch.inf)
    return scores.softmax(-1), scores.logsumexp(-1)


@torch.autocast("cpu", enabled=False)
def _forward(query, key, value, query_starts, key_starts, most_q, most_k, dropout, causal, debug, **options):
    assert query.dtype == key.dtype == value.dtype == torch.bfloat16
    output = torch.full_like(query, torch.nan)  # the kernel leaves a query of no sequence unwritten
    logsumexp = torch.full((query.shape[1], len(query)), torch.nan)
    keys_read.append(0)
    for q, k in _sequences(query_starts, key_starts, most_q, most_k, options.get("seqused_k")):
        probs, total = _probabilities(query[q], key[k], options["scale"], causal, options.get("window_size_left"))
        values = value[k].repeat_interleave(query.shape[1] // key.shape[1], dim=1)
        output[q] = torch.einsum("hqk,khd->qhd", probs, values.float())
        logsumexp[:, q] = total if k.stop > k.start else torch.inf
        keys_read[-1] += k.stop - k.start
    return output, logsumexp, torch.zeros(2), torch.zeros(()), torch.empty(0)


@torch.autocast("cpu", enabled=False)
def _backward(gradient, query, key, value, output, _, q_starts, k_starts, most_q, most_k, __, causal, *___, **options):
    of_query, of_key, of_value = (torch.full_like(x, torch.nan) for x in (query, key, value))
    repeats, scale = query.shape[1] // key.shape[1], options["scale"]
    for q, k in _sequences(q_starts, k_starts, most_q, most_k):
        probs, _ = _probabilities(query[q], key[k], scale, causal, options.get("window_size_left"))
        keys, values = (x[k].float().repeat_interleave(repeats, dim=1) for x in (key, value))
        of_probs = torch.einsum("qhd,khd->hqk", gradient[q].float(), values)
        of_scores = scale * probs * (of_probs - (probs * of_probs).sum(-1, keepdim=True))
        of_query[q] = torch.einsum("hqk,khd->qhd", of_scores, keys)
        of_key[k] = torch.einsum("hqk,qhd->khd", of_scores, query[q].float()).unflatten(1, (-1, repeats)).sum(2)
        of_value[k] = torch.einsum("hqk,qhd->khd", probs, gradient[q].float()).unflatten(1, (-1, repeats)).sum(2)
    return of_query, of_key, of_value


@cache
def _register_operators():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _forward, "CPU")
    library.impl("_flash_attention_backward", _backward, "CPU")
    return library


def trace(recorder, step):
    """As a CUDA graph does, a trace repeats the operators alone, and cannot read a tensor's value."""
    return make_fx(step)()


class _LateCopies:
    """An event whose copies are made only when it is waited for. Until then their destinations hold NaN."""

    def __init__(self, copies):
        self.copies = copies
        for destination, _ in copies:
            destination.fill_(255)

    def synchronize(self):
        while self.copies:
            destination, source = self.copies.pop()
            destination.copy_(source)

    def wait(self, stream):
        self.synchronize()


def install_side_stream(monkeypatch):
    def start(self, copies):
        return copy_stream.Transfer(copies, _LateCopies(list(copies)), compute_stream=None)

    monkeypatch.setattr(copy_stream.CopyStream, "start", start)
    monkeypatch.setattr(copy_stream, "host_page", lambda like: torch.from_numpy(np.empty(len(like), np.uint8)))


def install(monkeypatch):
    """Make runs on the CPU take the GPU's kernels, its graphs, its side stream and its memory plan."""
    install_side_stream(monkeypatch)
    _register_operators()
    monkeypatch.setattr(packed_attention, "packed_kernel_for", lambda _: packed_attention.varlen)
    monkeypatch.setattr(decode_kernels, "decode_kernels_for", lambda _: [decode_kernels.varlen])
    monkeypatch.setattr(extend_attention, "extend_kernel_for", lambda _: extend_attention.varlen)
    monkeypatch.setattr(cuda_graphs, "available", lambda _: True)
    monkeypatch.setattr(cuda_graphs.CudaGraphRecorder, "record", trace)
    monkeypatch.setattr(memory_planner, "device_memory", lambda _: 80e9)
