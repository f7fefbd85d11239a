"""`fgc selftest`: checks and times a spread of programs on the first GPU."""
