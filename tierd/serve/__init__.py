"""Serving the pool: the socket for jobs, and HTTP for people."""
