"""Programs whose results' rows start at any byte, and schedules that store them with no TMA."""

_PROGRAM = """
epi.func @unaligned(%x: tensor<M x K x bf16>, %w: tensor<N x K x bf16>) {{
  %wt = epi.transpose %w
  %acc = epi.matmul %x, %wt
  %y = epi.cast %acc {{to = {}}}
  epi.return %y
}}
"""
_TILE = {"mainloop": "wgmma", "tile_m": 64, "tile_n": 128, "split_k": 1, "stream_k": False, "swap": False}
CASES = {
    f"{element}-{width}": (_PROGRAM.format(element), _TILE | {"epilogue_n": width})
    for element, width in [("bf16", 32), ("bf16", 64), ("f8E4M3FN", 64), ("f32", 32), ("i64", 16)]
}
CASES["two blocks of rows"] = _PROGRAM.format("bf16"), _TILE | {"tile_m": 128, "pingpong": True}
