#!/usr/bin/env bash
# GRPO on GPU 0, with a vLLM server on GPU 1. Arguments override the recipe, and SERVE_FLAGS go to the server.
set -euo pipefail
model="${MODEL:-Qwen/Qwen2.5-1.5B-Instruct}"
port="${PORT:-8000}"

# Its routes for new weights have no authentication, so it stays on loopback.
# shellcheck disable=SC2086
CUDA_VISIBLE_DEVICES=1 VLLM_SERVER_DEV_MODE=1 \
    vllm serve "$model" --host 127.0.0.1 --port "$port" --generation-config vllm ${SERVE_FLAGS:-} &
server=$!
trap 'kill "$server"; wait "$server" || true' EXIT

CUDA_VISIBLE_DEVICES=0 python -m algos.grpo --config "$(dirname "$0")/../recipes/gsm8k_grpo.yaml" \
    --model "$model" --vllm_server_base_url "http://127.0.0.1:$port" "$@"
