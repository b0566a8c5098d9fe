"""What makes a run skip a step or stop, and what it then says."""
