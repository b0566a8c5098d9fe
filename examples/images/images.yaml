# Trains a small model and its vision tower, on two CPU ranks, to name the colour of a disc.
#   python examples/images/prepare.py runs/images/inputs
#   mcore-qwen35 train examples/images/images.yaml
#   mcore-qwen35 generate examples/images/images.yaml
model:
  path: runs/images/inputs
  init: random
  dtype: float32
parallel:
  pipeline_model_parallel_layout: "Ett|mL"
data:
  train: runs/images/inputs/train.jsonl
  seq_length: 128
  image_max_pixels: 1024   # four tokens
train:
  trainable: {vision: full}
  train_iters: 150
  global_batch_size: 2
optimizer:
  lr: 3e-3
  lr_warmup_iters: 5
  lr_decay_style: cosine
generate:
  prompts: runs/images/inputs/test.jsonl
  max_new_tokens: 12
output:
  dir: runs/images
  export: true
