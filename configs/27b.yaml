# The dense 27B on 32 GPUs.
# Its fullest rank fits in a rehearsal, with uneven routing. No GPU has run it.
model:
  path: qwen3.5-27b   # to fine-tune instead: Qwen/Qwen3.5-27B, and remove `init`
  init: random
  tokenizer: Qwen/Qwen3.5-27B
cluster:
  world_size: 32
  device: h100
parallel:
  pipeline_model_parallel_size: 4
  pipeline_model_parallel_layout: "Et*18|t*18|t*18|t*10mL"
  tensor_model_parallel_size: 4
data:
  train: data/train.jsonl
  valid: data/valid.jsonl
  seq_length: 4096
train:
  train_iters: 10_000
  micro_batch_size: 1
  global_batch_size: 256
  save_interval: 500
  async_save: true
optimizer:
  lr: 3e-4
  lr_warmup_iters: 500
  lr_decay_style: WSD
  lr_wsd_decay_iters: 2000
  adam_beta2: 0.95
  weight_decay: 0.1
ddp:
  overlap_param_gather: true
output:
  dir: runs/27b
