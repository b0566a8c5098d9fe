"""Qwen3.5's own multi-token-prediction head."""
