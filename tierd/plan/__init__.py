"""Planning: pure functions from a trace to a plan."""
