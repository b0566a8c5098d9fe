"""A model chunk, the relay between chunks, the losses on them, and the sums that keep replicas equal.

Start with `chunk.py`, and then `objective.py`.
"""
