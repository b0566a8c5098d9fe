# Retrains the 397B's MTP head on one node of 8 H100s, from stored hidden states. See docs/hidden-states.md.
#   mcore-qwen35 capture configs/397b-head.yaml model.path=...
#   mcore-qwen35 train configs/397b-head.yaml model.path=...
# It fits by `mcore-qwen35 plan`, with uneven routing, and both commands pass their rehearsals. No GPU has run it.
model:
  path: qwen3.5-397b-a17b   # a preset has no weights: name your fine-tune, Qwen/Qwen3.5-397B-A17B or a folder
cluster:
  world_size: 8
  device: h100
parallel:
  pipeline_model_parallel_layout: "mL"
  expert_model_parallel_size: 8
mtp:
  num_steps: 3
data:
  train: data/train.jsonl
  valid: data/valid.jsonl
  seq_length: 4096
  hidden_states: stores/397b   # 8 KiB a token
train:
  trainable: mtp
  epochs: 2
  micro_batch_size: 2
  global_batch_size: 64
optimizer:
  lr: 1e-4
  lr_decay_style: cosine
  lr_warmup_iters: 20
output:
  dir: runs/397b-head
  export: true
