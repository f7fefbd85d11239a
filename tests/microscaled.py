"""Programs on MXFP8, MXFP4, NVFP4 and unscaled fp4 operands."""

import re

FORMS = {
    "mxfp8": ("f8E4M3FN", "f8E8M0FNU", 32),
    "mxfp8_e5m2": ("f8E5M2", "f8E8M0FNU", 32),
    "mxfp4": ("f4E2M1FN", "f8E8M0FNU", 32),
    "nvfp4": ("f4E2M1FN", "f8E4M3FN", 16),
}
SIZES = {"B": 3, "G": 3, "M": 150, "N": 136, "K": 224}
PLAIN = "%y = epi.neg %acc"
GATED = "%gate, %up = epi.split %acc {axis = -1}\n%y = epi.mul %gate, %up"


def sizes(text):
    """Those of `SIZES` that a program has."""
    return {name: size for name, size in SIZES.items() if re.search(rf"\b{name}\b", text)}


def _blocks(form, layout):
    depth = FORMS[form][2]
    return f'{{block_a = [1, {depth}], block_b = [{depth}, 1], scale_layout = "{layout}"}}'


def _scales(form, layout, rows):
    _, scale, depth = FORMS[form]
    if layout == "blocked":
        return f"512*ceildiv({rows}, 128)*ceildiv(K, {4 * depth}) x {scale}"
    return f"{rows} x ceildiv(K, {depth}) x {scale}"


def linear(form, layout, x="", w="", cut=False, epilogue=PLAIN):
    """`x` and `w` are the operands' leading axes. With `cut`, groups cut M if `w` has one, and else K."""
    element = FORMS[form][0]
    return f"""epi.func @f(%x: tensor<{x}M x K x {element}>, %w: tensor<{w}N x K x {element}>,
        %sx: tensor<{x}{_scales(form, layout, "M")}>, %sw: tensor<{w}{_scales(form, layout, "N")}>
        {", %ends: tensor<G x i32>" * cut}) {{
      %wt = epi.transpose %w
      {"%swt = epi.transpose %sw" * (layout == "plain")}
      %acc = epi.{"grouped_matmul %x, %wt, %ends" if cut else "scaled_matmul %x, %wt"},
        %sx, {"%swt" if layout == "plain" else "%sw"} {_blocks(form, layout)}
      {epilogue}
      epi.return %y
    }}"""


def quantising(form, layout, after_gemm=False):
    """A is quantised in the program, from an argument or from an earlier product."""
    element, scale, depth = FORMS[form]
    rounding, blocks = ', round = "up"' * (scale == "f8E8M0FNU"), _blocks(form, layout)
    return f"""epi.func @f(%x: tensor<M x {"64" if after_gemm else "K"} x bf16>,
        %w: tensor<N x K x {element}>,
        %sw: tensor<{_scales(form, layout, "N")}>{", %v: tensor<64 x K x bf16>" * after_gemm}) {{
      %h = {"epi.matmul %x, %v" if after_gemm else "epi.neg %x"}
      %runs = epi.reshape %h : tensor<M x K/{depth} x {depth} x f32>
      %size = epi.abs %runs
      %peak = epi.reduce %size {{kind = "max", axes = [2]}}
      %ideal = epi.mul %peak, 0.25
      %nonzero = epi.max %ideal, 0.015625
      %step = epi.cast %nonzero {{to = {scale}{rounding}}}
      %units = epi.div %runs, %step
      %narrow = epi.cast %units {{to = {element}}}
      %q = epi.reshape %narrow : tensor<M x K x {element}>
      %grid = epi.reshape %step : tensor<M x K/{depth} x {scale}>
      {"%swt = epi.transpose %sw" if layout == "plain" else "%sq = epi.to_blocked %grid"}
      %wt = epi.transpose %w
      %y = epi.scaled_matmul %q, %wt, {"%grid, %swt" if layout == "plain" else "%sq, %sw"} {blocks}
      epi.return %y
    }}"""


UNSCALED = """epi.func @f(%x: tensor<M x K x f4E2M1FN>, %w: tensor<N x K x f4E2M1FN>) {
  %wt = epi.transpose %w
  %y = epi.matmul %x, %wt
  epi.return %y
}"""
PACKED_ALONG_N = """epi.func @f(%x: tensor<M x K x f4E2M1FN>, %w: tensor<K x N x f4E2M1FN>) {
  %y = epi.matmul %x, %w
  epi.return %y
}"""
TRANSPOSED_TEMPORARY = """epi.func @f(%x: tensor<K x 64 x bf16>, %v: tensor<64 x M x bf16>,
    %w: tensor<N x K x f4E2M1FN>) {
  %h = epi.matmul %x, %v
  %ht = epi.transpose %h
  %q = epi.cast %ht {to = f4E2M1FN}
  %wt = epi.transpose %w
  %y = epi.matmul %q, %wt
  epi.return %y
}"""

PROGRAMS = {
    **{f"{form} {layout}": linear(form, layout) for form in FORMS for layout in ("plain", "blocked")},
    **{
        f"{name} {layout}": text
        for layout in ("plain", "blocked")
        for name, text in {
            "batched": linear("mxfp8", layout, "B x ", "B x "),
            "shared weights": linear("nvfp4", layout, "B x "),
            "gated": linear("mxfp4", layout, epilogue=GATED),
            "groups of rows": linear("mxfp4", layout, w="G x ", cut=True),
            "groups of K": linear("mxfp8", layout, cut=True),
            "quantised input": quantising("mxfp8", layout),
            "quantised fp4 input": quantising("mxfp4", layout),
            "quantised product": quantising("nvfp4", layout, after_gemm=True),
        }.items()
    },
    "unscaled": UNSCALED,
    "packed along N": PACKED_ALONG_N,
    "transposed temporary": TRANSPOSED_TEMPORARY,
}
