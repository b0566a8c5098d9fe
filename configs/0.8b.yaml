# The dense, tied 0.8B on 8 GPUs, data-parallel.
# Its fullest rank fits in a rehearsal, with uneven routing. No GPU has run it.
model:
  path: qwen3.5-0.8b   # to fine-tune instead: Qwen/Qwen3.5-0.8B, and remove `init`
  init: random
  tokenizer: Qwen/Qwen3.5-0.8B
cluster:
  world_size: 8
  device: h100
parallel:
  pipeline_model_parallel_size: 1
data:
  train: data/train.jsonl
  valid: data/valid.jsonl
  seq_length: 4096
train:
  train_iters: 10_000
  micro_batch_size: 1
  global_batch_size: 128
  save_interval: 500
  async_save: true
optimizer:
  lr: 6e-4
  lr_warmup_iters: 500
  lr_decay_style: WSD
  lr_wsd_decay_iters: 2000
  adam_beta2: 0.95
  weight_decay: 0.1
ddp:
  overlap_param_gather: true
output:
  dir: runs/0.8b
