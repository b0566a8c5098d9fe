"""The process that a rank runs in: its launch, console, files, environment and failures."""
