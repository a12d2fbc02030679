#!/usr/bin/env bash
# serve.sh MODEL PORT [FLAG...]: run the test install of SGLang, on the CPU and on loopback alone.
# SGLang kills its whole process tree when it shuts down, so start this in a session of its own, as `setsid` does.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
export SGLANG_USE_CPU_ENGINE=1
export SGLANG_HOST_IP=127.0.0.1 # without it, SGLang finds its address by opening a route to the internet
export GLOO_SOCKET_IFNAME=lo
SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE="file://$(mktemp)" # its TCP store would listen on every interface
export SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE
export SGLANG_CUDA_COREDUMP_BEFORE_CRASH=0 SGLANG_PYSPY_DUMP_BEFORE_CRASH=0 # after a crash it would linger for a minute
export HF_HUB_DISABLE_TELEMETRY=1
export TORCH_COMPILE_DISABLE=1 # it would compile a few small functions

exec "$root/.venv-sglang/bin/python" -m sglang.launch_server --model-path "$1" --host 127.0.0.1 --port "$2" \
    --device cpu --dtype float32 --attention-backend torch_native --sampling-backend pytorch --grammar-backend none \
    --max-total-tokens 8192 --disable-overlap-schedule --skip-server-warmup --sleep-on-idle "${@:3}"
