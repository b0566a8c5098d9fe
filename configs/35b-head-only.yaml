# Tunes only the 35B's MTP head, on 4 GPUs. The frozen layers run no backward pass.
# Its fullest rank fits in a rehearsal, with uneven routing. No GPU has run it.
model:
  path: qwen3.5-35b-a3b   # a preset has no weights: to train, name Qwen/Qwen3.5-35B-A3B or a folder
cluster:
  world_size: 4
  device: h100
parallel:
  pipeline_model_parallel_layout: "Et*12|t*12|t*11|t*5mL"
data:
  train: data/train.jsonl
  valid: data/valid.jsonl
  seq_length: 4096
train:
  epochs: 1
  global_batch_size: 64
  trainable: mtp
optimizer:
  lr: 1e-4
  lr_decay_style: cosine
  lr_warmup_iters: 20
output:
  dir: runs/35b-head-only
  export: true
