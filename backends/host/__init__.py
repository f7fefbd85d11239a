"""The native entry of a build: hand-written C, and the tables that a `Plan` adds to it."""
