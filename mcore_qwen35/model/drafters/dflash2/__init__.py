"""DFlash2: DFlash with convolutions inside a block, and a selector that chooses each draft given the one before."""
