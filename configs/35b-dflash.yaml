# Trains a DFlash drafter for the frozen 35B, on 8 GPUs. Five layers' outputs reach it from the stages before.
# Its fullest rank fits in a rehearsal, with uneven routing. No GPU has run it.
model:
  path: qwen3.5-35b-a3b   # a preset has no weights: to train, name Qwen/Qwen3.5-35B-A3B or a folder
cluster:
  world_size: 8
  device: h100
parallel:
  pipeline_model_parallel_layout: "Et*12|t*12|t*12|t*4mL"
data:
  train: data/generations.jsonl   # best, the model's own replies
  valid: data/valid.jsonl
  seq_length: 4096
dflash:
  target_layer_ids: [1, 10, 19, 28, 37]
  block_size: 16
train:
  epochs: 6
  global_batch_size: 32
  trainable: dflash
optimizer:
  lr: 6e-4
  lr_decay_style: cosine
  lr_warmup_iters: 200
output:
  dir: runs/35b-dflash
  export: true
