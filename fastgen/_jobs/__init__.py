"""Batch jobs: rows in, rows out, and nothing lost when the process dies."""
