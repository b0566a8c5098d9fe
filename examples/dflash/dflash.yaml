# After `make demo`: trains a DFlash drafter for the demo's model on two CPU ranks, and decodes with it.
#   mcore-qwen35 train examples/dflash/dflash.yaml
#   mcore-qwen35 generate examples/dflash/dflash.yaml
model:
  path: runs/demo/hf
  dtype: float32
parallel:
  pipeline_model_parallel_layout: "Etttt|mL"
data:
  train: runs/demo/inputs/train.jsonl
  seq_length: 128
dflash:
  block_size: 4
  num_hidden_layers: 1
train:
  trainable: dflash
  train_iters: 100
  micro_batch_size: 4
  global_batch_size: 8
optimizer:
  lr: 3e-3
  lr_warmup_iters: 10
  lr_decay_style: cosine
generate:
  prompts: examples/demo/prompts.txt
  apply_chat_template: false
  max_new_tokens: 40
output:
  dir: runs/dflash
  export: true
