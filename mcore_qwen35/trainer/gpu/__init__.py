"""What a GPU run does around its steps: the kernel check, the warm-up and garbage collection."""
