"""Finds what a model's name stands for: a folder, a Hub id, a preset or a checkpoint. Nothing here imports torch."""
