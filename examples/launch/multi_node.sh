#!/usr/bin/env bash
# GRPO on several nodes. Run it on each, with an --output_dir that they share. Arguments override the recipe.
#   NODES=2 NODE=0 MASTER_ADDR=<node 0's address> examples/launch/multi_node.sh --output_dir /shared/run
exec torchrun --nnodes "${NODES:?}" --node-rank "${NODE:?}" --nproc-per-node "${RANKS:-gpu}" \
    --master-addr "${MASTER_ADDR:?}" --master-port "${MASTER_PORT:-29500}" \
    -m algos.grpo --config "$(dirname "$0")/../recipes/gsm8k_grpo.yaml" "$@"
