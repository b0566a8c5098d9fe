"""The model: described whole, built a stage at a time. Start with `specs.py`.

Its modules import Megatron, except those under `architecture/`, and the drafters' settings and descriptions.
"""
