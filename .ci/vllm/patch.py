"""python patch.py SOURCE PACKAGE: all that the test build changes in vLLM's source archive and in its package."""

import re
import sys
from pathlib import Path


def substitute(path: Path, changes: dict[str, str]) -> None:
    text = path.read_text()
    for pattern, replacement in changes.items():
        text, count = re.subn(pattern, replacement, text, flags=re.MULTILINE)
        if not count:
            sys.exit(f"{path} has no {pattern!r}. The patches are for vLLM 0.32.0.")
    path.write_text(text)


source, package = map(Path, sys.argv[1:])

# Attention for three head sizes and no fp8 cache, which compiles in a fraction of the time.
sizes = {"HEAD_DIMS_32": [32, 64, 128], "HEAD_DIMS_16": [], "ISA_FOR_FP8": []}
substitute(source / "csrc/cpu/generate_cpu_attn_dispatch.py", {f"^{k} = .*": f"{k} = {v}" for k, v in sizes.items()})

# The operators that need oneDNN are not registered.
substitute(
    source / "csrc/cpu/torch_bindings.cpp", {r"^(#if defined\(__AVX512F__\) \|\|) defined\(__AVX2__\) \|\|": r"\1"}
)

# Without Triton, the slot mapping has a stand-in, which still takes two arguments that its caller has dropped.
substitute(
    package / "utils/cpu_triton_utils.py",
    {
        r"^    block_size: int,\n(?=    slot_mapping:)": "",
        r"^    BLOCKS_PER_KV_BLOCK: .*\n": "",
        r"^    if BLOCKS_PER_KV_BLOCK != 1:\n.*": "    block_size = KV_CACHE_BLOCK_SIZE",
    },
)

# Only the AVX2 kernels are built, so it must not look for others on a CPU that could run them.
for name in ("platforms/cpu.py", "model_executor/layers/utils.py", "v1/attention/backends/cpu_attn.py"):
    substitute(package / name, {r"torch\.cpu\._is_(avx512|amx)\w*_supported\(\)": "False"})
