"""The model's layers as decoding runs them: over caches, a round of tokens at a time."""
