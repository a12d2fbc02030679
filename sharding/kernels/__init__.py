"""Triton kernels for the elementwise work of a transformer layer. Import them only on a GPU, where torch has Triton.

Each reads its inputs once, computes in float32, and rounds once. Sizes that vary between calls are not specialized on,
so that a kernel is compiled once for a model, and never while a CUDA graph is being recorded.
"""
