"""From a program and its options to a built kernel."""
