#!/usr/bin/env bash
# Continues pretraining Qwen3.5-397B-A17B in Megatron-LM, on 32 nodes of 8 GPUs. Run it on each node.
# DATA is the prefix of Megatron's .bin and .idx files, and RUN a folder that all nodes share.
# No GPU has run it, and its memory use has not been measured.
set -euo pipefail
export CUDA_DEVICE_MAX_CONNECTIONS=1

torchrun --nnodes 32 --nproc-per-node 8 --node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR" \
  -m mcore_qwen35.integrations.megatron_lm \
  --hf-model Qwen/Qwen3.5-397B-A17B \
  --bf16 \
  --pipeline-model-parallel-size 8 \
  --pipeline-model-parallel-layout 'Et*8|(t*9|)*4t*8|t*8|mL' \
  --tensor-model-parallel-size 2 \
  --sequence-parallel \
  --expert-model-parallel-size 32 \
  --expert-tensor-parallel-size 1 \
  --recompute-granularity full \
  --recompute-method uniform \
  --recompute-num-layers 1 \
  --use-distributed-optimizer \
  --overlap-grad-reduce \
  --overlap-param-gather \
  --mtp-loss-scaling-factor 0.1 \
  --moe-aux-loss-coeff 1e-3 \
  --data-path "$DATA" \
  --split 99,1,0 \
  --seq-length 4096 \
  --micro-batch-size 1 \
  --global-batch-size 1024 \
  --train-iters 2000 \
  --lr 1e-5 \
  --lr-warmup-iters 50 \
  --lr-decay-style cosine \
  --eval-interval 200 \
  --eval-iters 4 \
  --save "$RUN" \
  --load "$RUN" \
  --save-interval 200 \
  "$@"
