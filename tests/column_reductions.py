"""GEMMs whose epilogues reduce down each column, and use what follows from the results."""


def _scaled_columns(lines: str) -> str:
    """`lines` make `%scales` and the full-size `%units` from `%blocks` of 64 rows and their `%peak`."""
    return f"""
    epi.func @columns(%x: tensor<64*R x K x bf16>, %w: tensor<K x N x bf16>) {{
      %acc = epi.matmul %x, %w
      %blocks = epi.reshape %acc : tensor<R x 64 x N x f32>
      %magnitude = epi.abs %blocks
      %peak = epi.reduce %magnitude {{kind = "max", axes = [1]}}
      {lines.replace("; ", chr(10))}
      %y = epi.cast %units {{to = bf16}}
      epi.return %y, %scales
    }}"""


CASES = {
    "a factor in place of the maximum, in two chunks": (
        _scaled_columns("%scales = epi.add %peak, 1.0; %f = epi.recip %scales; %units = epi.mul %blocks, %f"),
        {"R": 3, "N": 200, "K": 16},
        {"tile_m": 128, "tile_n": 256, "pingpong": False, "cluster_m": 1, "cluster_n": 1},
    ),
    "a factor of another type": (
        _scaled_columns(
            """%scales = epi.add %peak, 1.0; %large = epi.cmp %peak, 2.5 {pred = "gt"}
            %units = epi.select %large, %blocks, 0.0"""
        ),
        {"R": 3, "N": 40, "K": 16},
        {"tile_m": 64, "tile_n": 32, "pingpong": True},
    ),
}
"""By name: the program, its sizes and its schedule."""
