"""Hugging Face's weights: one table that is read in both directions, and their files."""
