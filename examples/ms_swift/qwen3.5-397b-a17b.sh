#!/usr/bin/env bash
# Fine-tunes Qwen3.5-397B-A17B and its MTP head with ms-swift on 32 nodes of 8 GPUs. See docs/ms-swift.md.
# On each node: NODE_RANK=0..31 MASTER_ADDR=HOST DATASET=chat.jsonl bash qwen3.5-397b-a17b.sh [more options]
set -euo pipefail
export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True

torchrun --nnodes 32 --nproc-per-node 8 --node-rank "${NODE_RANK:?}" --master-addr "${MASTER_ADDR:?}" \
  -m mcore_qwen35.integrations.ms_swift sft \
  --model Qwen/Qwen3.5-397B-A17B \
  --dataset "${DATASET:?}" \
  --output_dir runs/qwen3.5-397b-a17b \
  --tuner_type full \
  --pipeline_model_parallel_size 8 \
  --pipeline_model_parallel_layout 'Et*8|(t*9|)*4t*8|t*8|mL' \
  --tensor_model_parallel_size 2 \
  --sequence_parallel true \
  --expert_model_parallel_size 32 \
  --mtp_num_layers 1 \
  --mtp_loss_scaling_factor 0.1 \
  --moe_aux_loss_coeff 1e-3 \
  --moe_permute_fusion true \
  --recompute_granularity full \
  --recompute_method uniform \
  --recompute_num_layers 1 \
  --packing true \
  --max_length 4096 \
  --micro_batch_size 1 \
  --global_batch_size 512 \
  --train_iters 1000 \
  --lr 1e-5 \
  --lr_warmup_fraction 0.05 \
  --save_steps 200 \
  --save_safetensors true \
  "$@"
