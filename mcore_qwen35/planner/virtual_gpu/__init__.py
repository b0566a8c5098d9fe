"""The virtual GPU, on which Python takes its GPU branches while the CPU does the arithmetic. It is not public."""
