"""Recomputing: taping the ops of a block, dropping what it saved, and making that again."""
