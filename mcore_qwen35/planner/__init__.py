"""Costs of a model's parts, a simulation of Megatron's schedules, and the search for a layout. No torch."""
