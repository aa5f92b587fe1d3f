"""The comparisons behind docs/performance.md."""
