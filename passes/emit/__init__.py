"""The passes that print device code."""
