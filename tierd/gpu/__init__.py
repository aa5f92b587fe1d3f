"""What the daemon and jobs know of GPUs without torch. Its libraries come with the CUDA extras."""
