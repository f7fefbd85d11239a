"""CUTLASS's SM100 mainloop: TMA and `tcgen05.mma`."""
