"""Loads and calls compiled kernels."""
