# The 397B on 256 GPUs, with Megatron's fast settings and little recomputed. The last chunk holds only the losses.
# It needs Transformer Engine, DeepEP, and megatron-core 0.19.2 or later.
# Its fullest rank fits in a rehearsal, with uneven routing. No GPU has run it.
model:
  path: qwen3.5-397b-a17b   # to fine-tune instead: Qwen/Qwen3.5-397B-A17B, and remove `init`
  init: random
  tokenizer: Qwen/Qwen3.5-397B-A17B
cluster:
  world_size: 256
  device: h100
parallel:
  pipeline_model_parallel_size: 8
  pipeline_model_parallel_layout: "Et|(tt|)*29tm|L"
  tensor_model_parallel_size: 2
  expert_model_parallel_size: 32
data:
  train: data/train.jsonl
  valid: data/valid.jsonl
  seq_length: 4096
train:
  train_iters: 10_000
  micro_batch_size: 1
  global_batch_size: 1024
  save_interval: 500
  async_save: true
optimizer:
  lr: 1.5e-4
  lr_warmup_iters: 500
  lr_decay_style: WSD
  lr_wsd_decay_iters: 2000
  adam_beta2: 0.95
  weight_decay: 0.1
  use_precision_aware_optimizer: true
  exp_avg_dtype: bf16
  exp_avg_sq_dtype: bf16
ddp:
  overlap_param_gather: true
megatron:
  overlap_moe_expert_parallel_comm: true
  delay_wgrad_compute: true
  moe_token_dispatcher_type: flex
  moe_router_fusion: true
  recompute_granularity: selective
  recompute_modules: [moe_act, layernorm, shared_experts]
output:
  dir: runs/397b-pp8-interleaved
