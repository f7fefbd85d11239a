"""Printing for the CuTeDSL backend."""
