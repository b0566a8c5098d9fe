"""Hugging Face's weights: one table that is read in both directions, their files, and exports."""
