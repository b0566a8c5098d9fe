"""Ranks and their groups, Megatron on a CPU, and every difference between Megatron's versions."""
