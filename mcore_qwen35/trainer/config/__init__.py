"""A run's YAML, read and checked without torch. `schema.py` has the keys, and `run.py` what follows from them."""
