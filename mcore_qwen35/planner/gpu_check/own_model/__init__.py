"""`gpu-check --model`: the user's own weights, a layer at a time, in our stages and in transformers."""
