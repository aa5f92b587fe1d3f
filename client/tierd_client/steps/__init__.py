"""Steps: recording one as a trace, and following the plan that comes back."""
