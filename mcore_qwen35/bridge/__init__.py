"""The library: a model's chunks for any Megatron training loop, with its weights in and out."""
