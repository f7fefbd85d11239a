"""Hand-written device and host code, and how each is built."""
