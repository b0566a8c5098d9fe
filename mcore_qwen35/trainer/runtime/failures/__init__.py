"""Ends a job that has failed with one message, which names the rank at fault."""
