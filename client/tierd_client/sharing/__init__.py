"""The job among others: what it needs, the share that it holds, and giving that up."""
