# Fine-tunes the 35B on 32 GPUs, with a head that follows the model and never moves it.
# Its fullest rank fits in a rehearsal, with uneven routing. No GPU has run it.
model:
  path: qwen3.5-35b-a3b   # a preset has no weights: to train, name Qwen/Qwen3.5-35B-A3B or a folder
cluster:
  world_size: 32
  device: h100
parallel:
  pipeline_model_parallel_layout: "Et*11|t*11|t*11|t*7mL"
  expert_model_parallel_size: 8
data:
  train: data/train.jsonl
  valid: data/valid.jsonl
  seq_length: 4096
train:
  epochs: 1
  global_batch_size: 64
mtp:
  detach: true
optimizer:
  lr: 1e-5
  lr_decay_style: cosine
  lr_warmup_iters: 20
output:
  dir: runs/35b-detached
  export: true
