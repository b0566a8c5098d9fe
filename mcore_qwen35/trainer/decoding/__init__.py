"""Speculative decoding on the training layout, and what is measured of it."""
