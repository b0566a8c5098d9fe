"""Where a run starts from, and how it is saved, resumed and exported."""
