# Tunes only the 35B's MTP head, on 4 GPUs. The frozen layers run no backward pass, so two stages take nearly all.
# `mcore-qwen35 check` passes on this file; no GPU has run it, and the check leaves activations out.
model:
  path: qwen3.5-35b-a3b   # a preset has no weights: to train, name Qwen/Qwen3.5-35B-A3B or a folder
cluster:
  world_size: 4
  device: h100
parallel:
  pipeline_model_parallel_layout: "Et*19|t*19|ttm|L"
mtp:
  loss_stage: mtp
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
