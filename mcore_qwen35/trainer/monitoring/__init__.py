"""What a run logs and shows of itself."""
