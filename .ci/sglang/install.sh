#!/usr/bin/env bash
# install.sh BASE VENV: make a venv, on top of the venv BASE, in which SGLang runs on a CPU. It is for tests only.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
site() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

"$1/bin/python" -m venv --clear "$2"
packages=$(site "$2")
site "$1" > "$packages/base.pth"
"$2/bin/python" -m pip install --quiet --no-deps --no-compile --requirement "$here/requirements.txt"

cp "$here/sgl_kernel.py" "$packages"
# PyPI's torchvision is built for CUDA, and cannot register its operators with a CPU's torch. Text models use none.
: > "$packages/torchvision/_meta_registrations.py"
# Its LoRA code pins host memory, which needs a GPU.
sed -i 's/pin_memory=True/pin_memory=False/; s/\.pin_memory()//' \
    "$packages"/sglang/srt/lora/{layers,backend/torch_backend}.py
