#!/usr/bin/env bash
# install.sh VENV: give a venv vLLM 0.32.0 for an x86 CPU with AVX2. It is patched, and for tests only.
# PyPI's wheel has kernels for CUDA alone, so the CPU's are compiled from PyPI's source archive. That needs g++.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
python=$(cd "$1" && pwd)/bin/python
version=0.32.0
source "$here/env.sh"

if ! grep -qw avx2 /proc/cpuinfo || ! command -v g++ >/dev/null; then
    echo "The test build of vLLM needs Linux on a CPU with AVX2, and g++." >&2
    exit 1
fi
install() { "$python" -m pip install --quiet --constraint "$here/constraints.txt" "$@"; }
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

install torch setuptools setuptools-rust setuptools-scm wheel
CARGO_NET_OFFLINE=true VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$version \
    "$python" -m pip download --quiet --no-deps --no-build-isolation --no-binary vllm "vllm==$version"
tar -xzf "vllm-$version.tar.gz" --strip-components 1
install numba --requirement requirements/common.txt
install --no-deps "vllm==$version"

site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
"$python" "$here/patch.py" . "$site/vllm"
make --silent --jobs "$(nproc)" --file "$here/kernels.mk" PYTHON="$python" SITE="$site"
