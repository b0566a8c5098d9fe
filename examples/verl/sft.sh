#!/usr/bin/env bash
# Fine-tunes Qwen3.5-35B-A3B and its MTP head with verl's SFT trainer, on 2 nodes of 8 GPUs. See docs/verl.md.
# On each node: NODE_RANK=0..1 MASTER_ADDR=HOST DATASET=train.parquet bash sft.sh [more overrides]
# No GPU has run it, and its memory use has not been measured.
set -euo pipefail

torchrun --nnodes 2 --nproc-per-node 8 --node-rank "${NODE_RANK:?}" --master-addr "${MASTER_ADDR:?}" \
  -m verl.trainer.sft_trainer \
  engine=mcore_qwen35 \
  optim=megatron \
  model.path=Qwen/Qwen3.5-35B-A3B \
  model.mtp.enable=True \
  model.mtp.enable_train=True \
  engine.pipeline_model_parallel_size=4 \
  "engine.pipeline_model_parallel_layout='Et*13|t*14|t*13|mL'" \
  engine.expert_model_parallel_size=4 \
  engine.expert_tensor_parallel_size=1 \
  engine.override_transformer_config.recompute_granularity=full \
  optim.lr=1e-5 \
  data.train_files="${DATASET:?}" \
  data.max_length=4096 \
  trainer.logger=[console] \
  trainer.default_local_dir=runs/verl-sft \
  "$@"
