# LoRA on the 35B, under a fully trained MTP head, on 8 GPUs.
# Its fullest rank fits in a rehearsal, with uneven routing. No GPU has run it.
model:
  path: qwen3.5-35b-a3b   # a preset has no weights: to train, name Qwen/Qwen3.5-35B-A3B or a folder
cluster:
  world_size: 8
  device: h100
parallel:
  pipeline_model_parallel_layout: "Et*22|t*18mL"
  expert_model_parallel_size: 4
data:
  train: data/train.jsonl
  valid: data/valid.jsonl
  seq_length: 4096
train:
  epochs: 1
  global_batch_size: 64
  trainable: {language_model: lora, mtp: full}
lora:
  rank: 16
  alpha: 32
optimizer:
  lr: 1e-4
  lr_decay_style: cosine
  lr_warmup_iters: 20
output:
  dir: runs/35b-lora
  export: true
