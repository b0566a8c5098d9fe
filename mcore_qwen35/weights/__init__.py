"""A rank's parameters as boxes of global tensors, and the sources that they are filled from."""
