"""Megatron without a GPU, the differences between its versions, and each use of its private names."""
