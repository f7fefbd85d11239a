"""Runs varied programs at small ragged sizes, for compute-sanitizer. It needs no PyTorch.

FGC_TEST_ARCH names an architecture other than the GPU's own.

python tests/gpu/sanitize.py --build-only
compute-sanitizer --tool memcheck python tests/gpu/sanitize.py
compute-sanitizer --tool racecheck python tests/gpu/sanitize.py
"""

import argparse
import functools
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from fgc.backends.targets import TARGETS
from fgc.compiler import compile, parse
from fgc.compiler.check import check
from fgc.compiler.inputs import random_inputs
from fgc.compiler.syntax.parser import epi_function
from fgc.runtime import SlowPathWarning
from fgc.tools.run import download, upload
from under_test import arch_of, needs_hopper

sys.path.append(str(Path(__file__).parents[1]))
from fused_ends import awkward_inputs, random_ends
from prologues import random_prologue

EXAMPLES = Path(__file__).parents[2] / "examples"
SAMPLE = {
    "bias_gelu": ({"M": 131, "N": 77, "K": 45}, None),
    "wgrad": ({"M": 264, "N": 136, "K": 200}, {"pingpong": False, "cluster_m": 2, "cluster_n": 2}),
    "baddbmm": ({"B": 3, "M": 129, "N": 200, "K": 72}, {"pingpong": True, "cluster_m": 2}),
    "swiglu_quant": ({"M": 131, "N": 512, "K": 72}, None),
    "dswiglu": ({"M": 131, "N": 200, "K": 72}, None),
    "dgelu_dbias": ({"M": 259, "N": 200, "K": 40}, None),
    "cross_entropy": ({"M": 67, "N": 1001, "K": 40}, None),
    "rope_gather": ({"M": 131, "N": 384, "K": 40, "P": 50}, None),
    "nvfp4": ({"M": 131, "N": 208, "K": 40}, None),
    "block_fp8": ({"M": 256, "N": 384, "K": 40}, None),
    "layernorm": ({"M": 131, "N": 1000, "K": 40}, {"row_reduce": "cluster"}),
    "softmax": ({"M": 131, "N": 777, "K": 40}, {"row_reduce": "split"}),
    "fp8_block": ({"M": 131, "N": 200, "K": 2320}, None),
    "int8_zero_point": ({"M": 19, "N": 200, "K": 272}, {"swap": True, "tile_m": 16, "split_k": 4}),
    "swiglu": ({"M": 35, "N": 400, "K": 200}, {"swap": True, "tile_m": 32, "split_k": 2, "pingpong": True}),
    "residual": ({"M": 131, "N": 200, "K": 264}, {"tile_m": 128, "tile_n": 128, "split_k": 4}),
    "plain": ({"M": 1100, "N": 1100, "K": 40}, {"dynamic": True, "tile_m": 64, "tile_n": 64, "cluster_m": 2}),
    "moe_swiglu": ({"M": 131, "N": 208, "K": 72, "G": 5}, None),
    "moe_fp8_bias": ({"M": 131, "N": 288, "K": 144, "G": 5}, None),
    "moe_wgrad": ({"M": 136, "N": 72, "K": 300, "G": 5}, None),
    "moe_combine": ({"M": 300, "N": 264, "K": 40, "G": 5, "T": 50}, None),
    "moe_gather": ({"M": 131, "N": 208, "K": 200, "G": 5, "T": 50}, None),
    "lora": ({"M": 131, "N": 200, "K": 200, "R": 24}, None),
    "qkv": ({"M": 35, "K": 72, "S": 50}, None),
    "router": ({"M": 131, "K": 72}, None),
    "w4a16_swiglu": ({"M": 131, "N": 200, "K": 672}, {"swap": True, "tile_m": 256, "tile_n": 128}),
    "w4a16": ({"M": 9, "N": 200, "K": 4224}, {"swap": True, "tile_m": 16, "tile_n": 64, "pingpong": False}),
    "gptq": ({"M": 19, "N": 200, "K": 384}, {"split_k": 2}),
    "moe_mxfp4": ({"M": 37, "N": 200, "K": 1440, "G": 5}, {"swap": True, "tile_m": 16, "tile_n": 256}),
    "nf4": ({"M": 35, "N": 72, "K": 576}, {"mainloop": "mma_sync"}),
    "norm_linear": ({"M": 19, "N": 200, "K": 1160}, None),
}
DECODING = {"fast_math": True, "shapes": [SAMPLE["norm_linear"][0]]}
"""With these options, a norm is in its GEMM's launch."""


RANDOM = {
    f"{kind}-{seed}": functools.partial(draw, seed, most=150)
    for kind, draw in (("ends", random_ends), ("prologue", random_prologue))
    for seed in range(8)
}
"""Programs that mix gathers, sums, ranges and scatters, and programs with prologues."""


def case(name):
    """The module, its sizes and `compile`'s options. Hopper's own pins are left out elsewhere."""
    arch = arch_of("cutedsl")
    if name in RANDOM:
        text, sizes, fast_math = RANDOM[name]()
        return parse(text), sizes, {"arch": arch, "fast_math": fast_math}
    sizes, pins = SAMPLE[name]
    if needs_hopper(pins) and not TARGETS[arch].wgmma:
        pins = None
    options = {"arch": arch, "schedule": pins, **(DECODING if name == "norm_linear" else {})}
    return parse(EXAMPLES / f"{name}.mlir"), sizes, options


def build(name):
    module, _, options = case(name)
    return compile(module, backend="cutedsl", jit=False, **options)


def launches(name):
    return build(name).launches


def run(name):
    module, sizes, options = case(name)
    print(f"{name} at {sizes}", end=": ", flush=True)
    args = (awkward_inputs if name in RANDOM else random_inputs)(module, sizes, 0)
    outputs = (kernel := build(name))(*upload(args))
    results = download(outputs if isinstance(outputs, tuple) else [outputs], epi_function(module, None))
    check(module, args, results, fast_math=options.get("fast_math", False))
    print(f"right, in {kernel.launches} launches")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = [*SAMPLE, *RANDOM]
    parser.add_argument("names", nargs="*", default=names, help=f"any of {', '.join(names)}")
    parser.add_argument("--build-only", action="store_true", help="fill the cache, in parallel")
    options = parser.parse_args()
    if options.build_only:
        with ProcessPoolExecutor() as pool:
            for name, count in zip(options.names, pool.map(launches, options.names), strict=True):
                print(f"{name}: built, {count} launches")
        return
    warnings.simplefilter("ignore", SlowPathWarning)
    for name in options.names:
        run(name)


if __name__ == "__main__":
    main()
