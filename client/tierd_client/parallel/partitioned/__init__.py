"""One model over several devices: its graph is captured, costed, placed, and run in segments."""
