"""Tensors in, tensors out. `reference` states the mathematics that each kernel is tested against."""
