"""Real sm_90a kernels, built with no GPU."""

from pathlib import Path

import pytest
from corners import PROGRAMS
from fgc.backends.cutedsl.build import build_cubins, kernel_name
from fgc.compiler import parse
from fgc.compiler.driver.lowering import lower
from geometries import CASES

EXAMPLES = Path(__file__).parents[2] / "examples"
_NAMED = ("bias_gelu", "wgrad", "dswiglu", "dgelu_dbias", "swiglu_quant", "layernorm", "nvfp4", "rope_gather")
_NAMED += ("fp8_rowwise", "int8_zero_point", "moe_fp8_bias", "moe_wgrad")
_GEOMETRIES = ("24x48 blocks", "4 parts in runs of 2, K x N", "an odd permutation")
TEXTS = {
    **{name: (EXAMPLES / f"{name}.mlir").read_text() for name in _NAMED},
    **{name: CASES[name].text for name in _GEOMETRIES},
    **{name: PROGRAMS[name][0] for name in ("f32", "i32", "i64", "widening", "casts in pairs")},
}


@pytest.mark.parametrize("name", TEXTS)
def test_builds(name):
    launches = lower(parse(TEXTS[name])).plan.launches
    for cubin in build_cubins([launch.source for launch in launches], "sm_90a"):
        assert cubin.startswith(b"\x7fELF")
        assert (
            90 in cubin[48:50]
        )  # the ELF flags name the architecture, in a byte that depends on the toolkit
        assert kernel_name(cubin).isidentifier()


@pytest.mark.parametrize(
    ("name", "fields"),
    [("bias_gelu", {}), ("dgelu_dbias", {"swap": True}), ("dswiglu", {"dynamic": True})],
)
def test_builds_a_cluster_that_splits_k(name, fields):
    (launch, *_) = lower(parse(TEXTS[name]), schedule={"split_k": 4, **fields}).plan.launches
    assert launch.cluster == 4
    assert build_cubins([launch.source], "sm_90a")[0].startswith(b"\x7fELF")


def test_each_kernel_is_named_after_its_function_and_place():
    text = (EXAMPLES / "logsumexp.mlir").read_text().replace("@logsumexp", "@head.loss")
    cubins = build_cubins([launch.source for launch in lower(parse(text)).plan.launches], "sm_90a")
    assert list(map(kernel_name, cubins)) == ["fgc_head_loss_kernel0_gemm_0", "fgc_head_loss_kernel1_rows_0"]


def test_a_failed_build_reports_its_output():
    with pytest.raises(RuntimeError, match="NameError"):
        build_cubins(["kernel = missing"], "sm_90a")
