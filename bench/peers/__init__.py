"""Other offloaders. They run in the environment that `make peers` sets up."""
