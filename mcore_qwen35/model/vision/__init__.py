"""The vision tower, and the places of its embeddings in training and decoding."""
