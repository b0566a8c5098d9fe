"""The virtual GPU, on which Python takes its GPU branches while the CPU computes. It is not public."""
