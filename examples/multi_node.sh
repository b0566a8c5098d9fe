#!/usr/bin/env bash
# Run on every node, with that node's number:
#   MASTER_ADDR=node0 NODES=32 NODE_RANK=0 examples/multi_node.sh configs/397b-pp8.yaml [section.key=value ...]
set -euo pipefail

exec torchrun \
  --nnodes "$NODES" --node-rank "$NODE_RANK" --nproc-per-node "${GPUS_PER_NODE:-8}" \
  --master-addr "$MASTER_ADDR" --master-port "${MASTER_PORT:-29500}" \
  -m mcore_qwen35 train "$@"
