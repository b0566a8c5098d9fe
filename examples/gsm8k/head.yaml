# Tunes the MTP head of tune.yaml's model for three drafts, on that model's own answers.
model:
  path: runs/gsm8k   # a run's folder stands for its newest checkpoint
  dtype: float32
mtp:
  num_steps: 3
data:
  train: runs/gsm8k/samples/generations.jsonl
  seq_length: 512
train:
  trainable: mtp
  train_iters: 60
  global_batch_size: 4
optimizer:
  lr: 1e-3
  lr_decay_style: cosine
generate:
  prompts: data/gsm8k/test.jsonl
  limit: 32
  max_new_tokens: 64
output:
  dir: runs/gsm8k-head
