"""The limits that MLP tiling and activation offloading keep to. The memory estimate reads them too."""

MLP_TILE_VALUES = 1 << 24  # tokens times the intermediate size: 64 MiB in float32
GPU_MLP_TILE_VALUES = 1 << 27  # 256 MiB in bf16, or 9,362 tokens of an 8B Llama
MIN_MLP_TILE_TOKENS = 2048  # with far fewer, reading the weights limits the matmuls

OFFLOAD_RESIDENT_LAYERS = 2  # whose saved activations are on the device: the running one, and one that is in transit


def mlp_tile_tokens(intermediate_size: int, on_gpu: bool) -> int:
    """The most tokens that a tiled MLP computes at once. A pass with no more than these is not tiled."""
    values = GPU_MLP_TILE_VALUES if on_gpu else MLP_TILE_VALUES
    return max(MIN_MLP_TILE_TOKENS, values // intermediate_size)
