# Fine-tunes the demo's model on GSM8K, on two CPU ranks. docs/tutorial.md walks through it.
model:
  path: runs/demo/hf
  dtype: float32
parallel:
  pipeline_model_parallel_layout: "Etttt|mL"
data:
  train: data/gsm8k/train.jsonl   # rows of `question` and `answer`
  seq_length: 512
train:
  train_iters: 60
  global_batch_size: 4
optimizer:
  lr: 2e-3
  lr_decay_style: cosine
generate:
  prompts: data/gsm8k/test.jsonl
  limit: 32
  max_new_tokens: 64
output:
  dir: runs/gsm8k
