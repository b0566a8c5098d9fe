# Fine-tunes the 0.8B on three conversations: with reasoning, with a reply that is not learnt, and with a tool.
#   mcore-qwen35 prepare examples/chat/chat.yaml --show 4
#   mcore-qwen35 train examples/chat/chat.yaml
model:
  path: Qwen/Qwen3.5-0.8B
data:
  train: examples/chat/conversations.jsonl
  seq_length: 1024
  supervised_turns: each
train:
  train_iters: 10
  global_batch_size: 1
optimizer:
  lr: 1e-5
output:
  dir: runs/chat
