#!/usr/bin/env bash
# GRPO on Qwen3.5-35B-A3B, whose MTP head follows the policy and drafts the rollouts. See docs/verl.md.
# On the head of a Ray cluster of 2 nodes of 8 GPUs: TRAIN=train.parquet VALID=test.parquet bash grpo.sh [more overrides]
# No GPU and no rollout engine has run it, and its memory use has not been measured.
set -euo pipefail

python -m verl.trainer.main_ppo \
  model_engine=mcore_qwen35 \
  algorithm.adv_estimator=grpo \
  data.train_files="${TRAIN:?}" \
  data.val_files="${VALID:?}" \
  actor_rollout_ref.model.path=Qwen/Qwen3.5-35B-A3B \
  actor_rollout_ref.model.mtp.enable=True \
  actor_rollout_ref.model.mtp.enable_train=True \
  actor_rollout_ref.model.mtp.enable_rollout=True \
  actor_rollout_ref.actor.megatron.pipeline_model_parallel_size=4 \
  "actor_rollout_ref.actor.megatron.pipeline_model_parallel_layout='Et*13|t*14|t*13|mL'" \
  actor_rollout_ref.actor.megatron.expert_model_parallel_size=4 \
  actor_rollout_ref.actor.megatron.expert_tensor_parallel_size=1 \
  actor_rollout_ref.actor.megatron.override_transformer_config.recompute_granularity=full \
  actor_rollout_ref.actor.megatron.param_offload=True \
  actor_rollout_ref.actor.megatron.optimizer_offload=True \
  actor_rollout_ref.actor.use_dynamic_bsz=True \
  actor_rollout_ref.actor.use_kl_loss=True \
  actor_rollout_ref.actor.optim.lr=1e-6 \
  actor_rollout_ref.rollout.name=vllm \
  actor_rollout_ref.rollout.n=8 \
  actor_rollout_ref.rollout.tensor_model_parallel_size=4 \
  critic.use_dynamic_bsz=True \
  trainer.nnodes=2 \
  trainer.n_gpus_per_node=8 \
  trainer.logger=[console] \
  "$@"
