"""`tierd demo`: the same training with and without tierd, each run in a process of its own."""

CANNOT_DOWNLOAD = 3
"""A worker's exit status."""
