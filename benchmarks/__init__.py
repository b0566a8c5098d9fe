"""Speed and memory, as ratios taken in one run. Run each as `python -m benchmarks.NAME` from the checkout."""
