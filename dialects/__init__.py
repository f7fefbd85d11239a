"""Types, ops, inference, verifiers, diagnostics, and the NumPy meaning of each op."""
