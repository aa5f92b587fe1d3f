"""The tierd daemon, and what it shares with its clients. Nothing here imports torch."""

__version__ = "0.1.0"
