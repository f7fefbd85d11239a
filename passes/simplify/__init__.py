"""Passes that simplify `epi` and know nothing of kernels."""
