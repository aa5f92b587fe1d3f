"""`make gpu-check`: what can only be checked on a real GPU."""
