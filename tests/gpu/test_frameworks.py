"""Tensors of each framework, and kernels in other processes."""

import os
import pickle
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from fgc.runtime import DeviceArray
from fgc.tools.cli import main
from fgc.tools.run import upload
from harness import ALIGNED, EXAMPLES, FUSED, POINTWISE, Program, both_programs, flags, mnk, torch

pytestmark = pytest.mark.filterwarnings("ignore::fgc.runtime.SlowPathWarning")
SIZES = [ALIGNED, mnk(131, 77, 45), mnk(0, 8, 8)]
HALF = Program(FUSED.text.replace("bf16", "f16"))


def converted(args, convert):
    return [convert(arg) if isinstance(arg, np.ndarray) else arg for arg in args]


def test_torch_parameters_and_results():
    x, w, *rest = POINTWISE.tensors(args := POINTWISE.inputs(ALIGNED))
    with torch.no_grad():
        results = POINTWISE.kernel(x, torch.nn.Parameter(w), *rest)
    assert [(type(each), each.device) for each in results] == [(torch.Tensor, x.device)] * 2
    POINTWISE.check(args, results)


def test_torch_packed_f4():
    program = Program.example("nvfp4")
    tensors = program.tensors(args := program.inputs(mnk(136, 256, 64)))
    packed = torch.empty(136, 128, dtype=torch.uint8, device="cuda")
    _, scales = program.kernel(*tensors, out=(packed.view(torch.float4_e2m1fn_x2), None))
    program.check(args, [packed, scales])


@pytest.mark.parametrize("how", ["default", "current", "given"])
def test_cupy(how):
    cupy = pytest.importorskip("cupy")
    side = cupy.cuda.Stream(non_blocking=True)
    for sizes in SIZES:
        x, *rest = converted(args := HALF.inputs(sizes), cupy.asarray)
        x, args[0] = x[::-1], args[0][::-1]
        cupy.cuda.Device().synchronize()
        with side if how == "current" else cupy.cuda.Stream.null:
            results = HALF.kernel(x, *rest, stream=side if how == "given" else None)
        cupy.cuda.Device().synchronize()
        assert all(isinstance(each, cupy.ndarray) for each in results)
        HALF.check(args, [each.get() for each in results])


def test_jax():
    jax = pytest.importorskip("jax")
    for sizes in SIZES:
        arrays = converted(args := FUSED.inputs(sizes), jax.numpy.asarray)
        results = FUSED.kernel(*arrays)
        assert all(isinstance(each, jax.Array) for each in results)
        FUSED.check(args, [np.asarray(each) for each in results])
    with pytest.raises(TypeError, match="an immutable JAX array"):
        FUSED.kernel(*arrays, out=results)
    with pytest.raises(TypeError, match="a tracer"):
        jax.jit(lambda x: FUSED.kernel(x, *arrays[1:]))(arrays[0])


def test_own_arrays():
    for sizes in SIZES:
        results = FUSED.kernel(*upload(args := FUSED.inputs(sizes)))
        assert all(isinstance(each, DeviceArray) for each in results)
        FUSED.check(args, [each.numpy() for each in results])


class Opaque:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_any_dlpack_tensor_on_a_side_stream():
    *tensors, alpha = FUSED.tensors(args := FUSED.inputs(SIZES[1]))
    side = torch.cuda.Stream()
    results = FUSED.kernel(*map(Opaque, tensors), alpha, stream=side)
    assert all(isinstance(each, DeviceArray) for each in results)
    FUSED.check(args, [torch.from_dlpack(each) for each in results])


def test_frameworks_mix():
    x, *_ = FUSED.tensors(args := FUSED.inputs(ALIGNED))
    FUSED.check(args, FUSED.kernel(x, *upload(args[1:])))


SAVED = """
import pickle, sys
for name in ("xdsl", "sympy", "lark", "cutlass", "torch", "fgc.compiler", "fgc.dialects", "fgc.backends"):
    sys.modules[name] = None
from fgc.runtime import DeviceArray, load

kernel = load("kernel")
with open("calls", "rb") as file:
    calls = pickle.load(file)
outcomes = [kernel(*map(DeviceArray.from_numpy, arrays), alpha) for *arrays, alpha in calls]
with open("results", "wb") as file:
    pickle.dump([[each.numpy() for each in results] for results in outcomes], file)
"""


@both_programs
def test_a_saved_kernel_runs_without_the_compiler(program, tmp_path):
    calls = [program.inputs(sizes) for sizes in (*SIZES, mnk(3, 520, 2056))]
    program.kernel.save(tmp_path / "kernel")
    (tmp_path / "calls").write_bytes(pickle.dumps(calls))
    subprocess.run([sys.executable, "-c", SAVED], cwd=tmp_path, env=os.environ | {"PATH": ""}, check=True)
    for args, results in zip(calls, pickle.loads((tmp_path / "results").read_bytes()), strict=True):
        program.check(args, results)


def test_fgc_run_launches_and_times_the_kernel(capsys):
    assert main(["run", str(EXAMPLES / "bias_gelu.mlir"), "--shape", "M=300,N=301,K=72", *flags()]) == 0
    output = capsys.readouterr().out
    assert "checked the kernel on" in output
    assert "us a call, in 1 kernel" in output


def test_a_killed_build_a_cold_cache_and_truncated_files(tmp_path):
    fgc = "import sys, under_test; from fgc.tools.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", fgc, "run", EXAMPLES / "plain.mlir", "--shape=M=12800,N=8,K=8", *flags()]
    options = {"env": os.environ | {"FGC_CACHE_DIR": str(tmp_path)}, "stdout": subprocess.PIPE, "text": True}
    options["cwd"] = os.path.dirname(__file__)

    def succeeds(process):
        return "checked the kernel on" in process.communicate()[0] and process.returncode == 0

    with subprocess.Popen(command, start_new_session=True, **options) as killed:
        while killed.poll() is None and not any(tmp_path.iterdir()):
            time.sleep(0.01)
        os.killpg(killed.pid, signal.SIGKILL)
    assert all([succeeds(process) for process in [subprocess.Popen(command, **options) for _ in range(8)]])
    for file in tmp_path.glob("*/*"):
        file.write_bytes(file.read_bytes()[:1000])
    assert succeeds(subprocess.Popen(command, **options))
