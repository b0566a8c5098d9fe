"""Weights in and out. Everything here moves boxes of the global tensors that Megatron's checkpoint keys name."""
