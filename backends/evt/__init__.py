"""Device code in CUTLASS C++: the headers in `include`, and how printed source is built."""
