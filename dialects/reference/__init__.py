"""The NumPy meaning of `epi`, which defines what a program computes."""
