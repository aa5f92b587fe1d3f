"""The pool: who holds how much of which tier."""
