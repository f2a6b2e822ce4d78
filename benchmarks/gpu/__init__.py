"""Checks, tests and times the CUDA back end on a GPU, within a fixed time."""
