# The 0.8B, trained further on a blend of text and conversations on 8 GPUs, with a validation loss for each kind.
# Its fullest rank fits in a rehearsal, with uneven routing. No GPU has run it.
model:
  path: qwen3.5-0.8b   # a preset has no weights: to train, name Qwen/Qwen3.5-0.8B
  tokenizer: Qwen/Qwen3.5-0.8B
cluster:
  world_size: 8
  device: h100
data:
  train:   # weights are shares of tokens
    - {path: data/web/*.jsonl.gz, weight: 80, name: web}
    - {path: data/code/*.parquet, weight: 19, name: code, columns: {text: content}}
    - {path: "hf://openai/gsm8k", weight: 1, subset: main}
  valid:
    - {path: data/web-valid.jsonl, name: web}
    - {path: "hf://openai/gsm8k", subset: main, split: test}
  seq_length: 4096
  cache_dir: data/cache   # shared by every run on these sources
train:
  train_iters: 2000
  micro_batch_size: 1
  global_batch_size: 128
  eval_interval: 200
  save_interval: 500
optimizer:
  lr: 5e-5
  lr_warmup_iters: 100
  lr_decay_style: cosine
output:
  dir: runs/0.8b-blend
