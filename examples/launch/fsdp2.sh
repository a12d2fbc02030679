#!/usr/bin/env bash
# GRPO on all of this node's GPUs under FSDP2. Arguments override the recipe.
exec torchrun --master-addr 127.0.0.1 --master-port "${MASTER_PORT:-29500}" --nproc-per-node "${RANKS:-gpu}" \
    -m algos.grpo --config "$(dirname "$0")/../recipes/gsm8k_grpo.yaml" --sharding fsdp2 "$@"
