"""Printing for the CUTLASS EVT backend."""
