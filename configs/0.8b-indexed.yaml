# The 0.8B, pretrained on Megatron's .bin and .idx on 8 GPUs. examples/pretrain_indexed.sh writes them from text.
# Its fullest rank fits in a rehearsal, with uneven routing. No GPU has run it.
model:
  path: qwen3.5-0.8b
  init: random
  tokenizer: Qwen/Qwen3.5-0.8B
cluster:
  world_size: 8
  device: h100
data:
  train: data/corpus   # data/corpus.bin and data/corpus.idx
  split: 990,10,0
  seq_length: 4096
  cache_dir: data/cache
train:
  train_iters: 10_000
  micro_batch_size: 1
  global_batch_size: 128
  eval_interval: 500
  save_interval: 500
optimizer:
  lr: 6e-4
  lr_warmup_iters: 500
  lr_decay_style: WSD
  lr_wsd_decay_iters: 2000
  adam_beta2: 0.95
  weight_decay: 0.1
output:
  dir: runs/0.8b-indexed
