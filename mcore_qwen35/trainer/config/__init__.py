"""A run's YAML and the model's architecture, read and checked without torch."""
