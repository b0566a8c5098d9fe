# The 122B on 64 GPUs.
# Its fullest rank fits in a rehearsal, with uneven routing. No GPU has run it.
model:
  path: qwen3.5-122b-a10b   # to fine-tune instead: Qwen/Qwen3.5-122B-A10B, and remove `init`
  init: random
  tokenizer: Qwen/Qwen3.5-122B-A10B
cluster:
  world_size: 64
  device: h100
parallel:
  pipeline_model_parallel_size: 4
  pipeline_model_parallel_layout: "Et*13|t*13|t*13|t*9mL"
  tensor_model_parallel_size: 2
  expert_model_parallel_size: 8   # the experts exchange tokens within a node
data:
  train: data/train.jsonl
  valid: data/valid.jsonl
  seq_length: 4096
train:
  train_iters: 10_000
  micro_batch_size: 1
  global_batch_size: 512
  save_interval: 500
  async_save: true
optimizer:
  lr: 2e-4
  lr_warmup_iters: 500
  lr_decay_style: WSD
  lr_wsd_decay_iters: 2000
  adam_beta2: 0.95
  weight_decay: 0.1
ddp:
  overlap_param_gather: true
megatron:
  recompute_granularity: full
output:
  dir: runs/122b
