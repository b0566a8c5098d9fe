# After `make demo`: retrains the demo's MTP head from stored hidden states. docs/tutorial.md has the commands.
model:
  path: runs/demo/hf
  dtype: float32
parallel:
  pipeline_model_parallel_layout: "m|L"   # two ranks, and no decoder layer
mtp:
  num_steps: 3
data:
  train: runs/demo/inputs/train.jsonl
  valid: runs/demo/inputs/valid.jsonl
  seq_length: 128
  hidden_states: runs/demo-states
train:
  trainable: mtp
  train_iters: 50
  micro_batch_size: 4
  global_batch_size: 16
optimizer:
  lr: 2e-3
  lr_warmup_iters: 10
  lr_decay_style: cosine
generate:
  prompts: examples/demo/prompts.txt
  apply_chat_template: false
  max_new_tokens: 40
output:
  dir: runs/demo-head
  export: true
