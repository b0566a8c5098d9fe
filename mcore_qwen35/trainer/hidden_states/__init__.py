"""Stores a frozen model's hidden states, and trains its drafter from them.

`capture.py` decides what to write, and `slices.py` runs the model a layer at a time. `store.py` is the format on the
disk, and `speculators.py` reads vLLM's. `training.py` hands the states to a run.
"""
