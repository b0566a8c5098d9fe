"""From a user's files to batches of tokens. Nothing here imports torch until a tokenizer is needed."""
