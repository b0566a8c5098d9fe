# The 35B, fine-tuned on conversations on 32 GPUs. See the masks first: mcore-qwen35 prepare THIS.yaml --show 3
# Its fullest rank fits in a rehearsal, with uneven routing. No GPU has run it.
model:
  path: qwen3.5-35b-a3b   # a preset has no weights: to train, name Qwen/Qwen3.5-35B-A3B
  tokenizer: Qwen/Qwen3.5-35B-A3B
cluster:
  world_size: 32
  device: h100
parallel:
  pipeline_model_parallel_size: 4
  pipeline_model_parallel_layout: "Et*11|t*11|t*11|t*7mL"
  expert_model_parallel_size: 8
data:
  train: data/chat/train-*.jsonl
  valid: data/chat/valid.jsonl
  seq_length: 8192
  supervised_turns: each   # the template keeps only the last turn's reasoning
  too_long: drop           # a truncated reply never ends
train:
  train_iters: 1000
  micro_batch_size: 1
  global_batch_size: 128
  eval_interval: 100
  save_interval: 100
optimizer:
  lr: 1e-5
  lr_warmup_iters: 30
  lr_decay_style: cosine
megatron:
  recompute_granularity: full
output:
  dir: runs/35b-chat
  export: true
  # wandb_project: qwen35  # needs the wandb extra
