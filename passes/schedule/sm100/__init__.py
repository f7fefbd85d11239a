"""The SM100 mainloops: TMA and `tcgen05.mma`."""
