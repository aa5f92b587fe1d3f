"""Drives: choosing and measuring them, space within a lease, and aligned direct I/O."""
