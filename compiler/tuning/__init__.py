"""The autotuner, and its files."""
