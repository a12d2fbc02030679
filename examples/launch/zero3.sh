#!/usr/bin/env bash
# DPO on all of this node's GPUs under ZeRO-3, which needs the extra `deepspeed`. Arguments override the recipe.
exec torchrun --master-addr 127.0.0.1 --master-port "${MASTER_PORT:-29500}" --nproc-per-node "${RANKS:-gpu}" \
    -m algos.dpo --config "$(dirname "$0")/../recipes/preferences_dpo.yaml" --sharding zero3 "$@"
