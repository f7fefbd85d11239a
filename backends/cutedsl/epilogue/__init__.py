"""Evaluates the printed graph on a tile of accumulators, for any mainloop."""
