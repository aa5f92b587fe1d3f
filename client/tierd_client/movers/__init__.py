"""Movers: they carry bytes between the device and a lower tier, and decide nothing."""
