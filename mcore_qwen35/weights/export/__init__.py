"""Writes a model as a Hugging Face folder, from a checkpoint or from live weights."""
