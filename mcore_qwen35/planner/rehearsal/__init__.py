"""Rehearses a job at its real size, on a virtual GPU whose floats have shapes and no values."""
