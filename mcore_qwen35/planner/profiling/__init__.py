"""Measures what each part of the model costs on this device, for the planner."""
