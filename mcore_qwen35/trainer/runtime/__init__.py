"""The process that a rank runs in: its launch, its network, the job's store, and failures."""
