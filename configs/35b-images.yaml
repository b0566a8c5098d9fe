# Fine-tunes the 35B and its vision tower on conversations with images, on 32 GPUs. The tower is on the first stage,
# which therefore has fewer layers.
# Its fullest rank fits in a rehearsal, with uneven routing. No GPU has run it.
model:
  path: qwen3.5-35b-a3b   # a preset has no weights: to train, name Qwen/Qwen3.5-35B-A3B or a folder
cluster:
  world_size: 32
  device: h100
parallel:
  pipeline_model_parallel_layout: "Et*8|t*13|t*13|t*6mL"
  expert_model_parallel_size: 8
data:
  train: data/train.jsonl
  valid: data/valid.jsonl
  seq_length: 4096
  images: true
  image_max_pixels: 1048576   # 1,024 tokens
train:
  epochs: 1
  global_batch_size: 64
  trainable: {vision: full}
optimizer:
  lr: 1e-5
  lr_decay_style: cosine
  lr_warmup_iters: 20
megatron:
  recompute_granularity: full
output:
  dir: runs/35b-images
  export: true
