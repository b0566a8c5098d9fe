"""Holds the kernels against their references, on this device and at a job's sizes."""
