# `make demo` runs this on three ranks. The second holds no decoder layer, only the MTP head.
model:
  path: runs/demo/inputs   # written by prepare.py
  init: random
  dtype: float32
parallel:
  pipeline_model_parallel_layout: "Etttt|m|L"
data:
  train: runs/demo/inputs/train.jsonl
  valid: runs/demo/inputs/valid.jsonl
  seq_length: 128
train:
  train_iters: 150
  micro_batch_size: 4
  global_batch_size: 16
  eval_interval: 50
  save_interval: 50
optimizer:
  lr: 5e-3
  min_lr: 2e-4
  lr_warmup_iters: 15
  lr_decay_style: cosine
  adam_beta2: 0.95
  weight_decay: 0.1
mtp:
  loss_scaling_factor: 0.3
generate:
  prompts: examples/demo/prompts.txt
  apply_chat_template: false
  max_new_tokens: 40
  temperature: 0.5
  top_k: 10
output:
  dir: runs/demo
  export: true
