"""The parts of the row kernel."""
