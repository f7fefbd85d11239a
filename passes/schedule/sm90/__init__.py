"""The SM90 warp-specialised mainloops: TMA and `wgmma`."""
