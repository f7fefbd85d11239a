"""GEMMs with a result that is contiguous along M."""

TWO_CASTS = """
epi.func @fp8_two_casts(
    %x: tensor<M x K x f8E4M3FN>,
    %w: tensor<N x K x f8E4M3FN>,
    %sa: tensor<M x ceildiv(K, 128) x f32>,
    %sb: tensor<ceildiv(K, 128) x ceildiv(N, 128) x f32>
) {
  %wt = epi.transpose %w
  %acc = epi.scaled_matmul %x, %wt, %sa, %sb {block_a = [1, 128], block_b = [128, 128]}
  %gate, %up = epi.split %acc {axis = 1}
  %act = epi.silu %gate
  %h = epi.mul %act, %up

  %rows = epi.reshape %h : tensor<M x N/256 x 128 x f32>
  %row_magnitude = epi.abs %rows
  %row_peak = epi.reduce %row_magnitude {kind = "max", axes = [2]}
  %row_nonzero = epi.max %row_peak, 1e-10
  %row_scales = epi.div %row_nonzero, 448.0
  %row_factor = epi.recip %row_scales
  %row_units = epi.mul %rows, %row_factor
  %q = epi.cast %row_units {to = f8E4M3FN}

  %columns = epi.reshape %h : tensor<M/128 x 128 x N/2 x f32>
  %column_magnitude = epi.abs %columns
  %column_peak = epi.reduce %column_magnitude {kind = "max", axes = [1]}
  %column_nonzero = epi.max %column_peak, 1e-10
  %column_scales = epi.div %column_nonzero, 448.0
  %column_factor = epi.recip %column_scales
  %column_units = epi.mul %columns, %column_factor
  %flat = epi.reshape %column_units : tensor<M x N/2 x f32>
  %transposed = epi.transpose %flat
  %qt = epi.cast %transposed {to = f8E4M3FN}
  epi.return %q, %row_scales, %qt, %column_scales
}
"""
"""SwiGLU for fp8 training: its result in blocks of 1 x 128, and the transpose likewise."""


def transposing(element, batch=""):
    """M is known to be a multiple of 16, and N may be anything."""
    return f"""
    epi.func @transposing(%x: tensor<{batch}16*R x K x bf16>, %w: tensor<K x N x bf16>) {{
      %acc = epi.matmul %x, %w
      %transposed = epi.transpose %acc
      %y = epi.cast %transposed {{to = {element}}}
      epi.return %y
    }}"""


SHORT_RUNS = """
epi.func @short_runs(%x: tensor<48*R x K x bf16>, %w: tensor<K x N x bf16>) {
  %acc = epi.matmul %x, %w
  %runs = epi.reshape %acc : tensor<R x 48 x N x f32>
  %transposed = epi.transpose %runs
  %y = epi.cast %transposed {to = f8E5M2}
  epi.return %y
}"""
"""A warpgroup's 64 rows would span two runs, so each warp stores its own."""

CASES = {
    "two casts": (TWO_CASTS, {"M": 128, "N": 256, "K": 128}, {}),
    "fp8": (
        transposing("f8E5M2"),
        {"R": 9, "N": 75, "K": 32},
        {"tile_m": 128, "tile_n": 64, "epilogue_n": 64},
    ),
    "fp8, ping-pong": (
        transposing("f8E4M3FN", "B x "),
        {"B": 2, "R": 11, "N": 41, "K": 16},
        {"tile_m": 128, "tile_n": 32, "pingpong": True, "epilogue_n": 16, "output_stages": 2},
    ),
    "fp8, short runs": (SHORT_RUNS, {"R": 3, "N": 20, "K": 16}, {"tile_m": 64, "tile_n": 32, "swap": False}),
    "bf16, ping-pong": (
        transposing("bf16", "B x "),
        {"B": 2, "R": 5, "N": 100, "K": 32},
        {"tile_m": 64, "tile_n": 48, "pingpong": True},
    ),
    "f32": (transposing("f32"), {"R": 11, "N": 41, "K": 32}, {"tile_m": 128, "tile_n": 32, "pingpong": True}),
    "swapped": (transposing("bf16"), {"R": 3, "N": 136, "K": 32}, {"swap": True, "tile_m": 32}),
}
"""By name: the program, its sizes and its schedule."""
