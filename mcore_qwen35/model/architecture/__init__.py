"""The model's shape, as a Hugging Face config describes it, and which parts train. Nothing here imports torch."""
