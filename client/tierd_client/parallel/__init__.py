"""Spreading one model's work over several workers, threads or devices."""
