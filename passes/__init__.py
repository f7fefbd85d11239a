"""The passes, one to a file, and the analyses that they share."""
