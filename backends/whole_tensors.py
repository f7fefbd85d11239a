"""How the kernels of `tile.copy` and `tile.scatter_add` divide their work. The printer needs it too."""

WARPS = 8
THREADS = 32 * WARPS
STRIP = 256
"""The columns of a row that one warp takes at a time."""
LIST_OWNERS = 1024
"""How many warps share out the destination's rows to link. Each of them reads the whole index."""
