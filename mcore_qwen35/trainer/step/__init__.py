"""One training step. Read `trainer.py`, then `forward_backward.py`; the others are their parts."""
