"""A DFlash drafter's own folder: finding it, reading it and exporting it."""
