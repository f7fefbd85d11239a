"""Which context a call runs in, on the mock driver: green ones, those of streams, and after a reset."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from fgc.runtime import Kernel, gpus
from mock_cuda import as_revision_1, driver, empty, gemm, green, library, operands, stream_in, timing
from test_c_api import SIZES, described, driver_has, opened

PRIMARY = 100


@pytest.fixture
def kernel(request):
    """One that no context has loaded yet."""
    driver().take()
    return Kernel([library(gemm(name=request.node.name))])


def launch_of(kernel, gpu=0, **options):
    kernel(*(empty(shape, gpu=gpu) for shape in ((4096, 8), (2048, 8), (4096, 2048))), **options)
    (only,) = driver().take()
    return only.context, only.grid


@pytest.mark.parametrize("stream", [None, 0, 1, 2])
def test_a_default_stream_is_the_current_context_s_and_the_grid_fits_that(kernel, stream):
    modules = driver().variable("module_count").value
    for _ in range(2):
        for context, grid in ((green(16), 16), (PRIMARY, 128), (green(40), 40)):
            with driver().inside(context):
                assert launch_of(kernel, stream=stream) == (context, grid)
    assert driver().variable("module_count").value == modules + 3 * 2


@pytest.mark.parametrize("current", [0, PRIMARY, green(16), green(24)])
def test_any_other_stream_brings_its_own_context(kernel, current):
    with driver().inside(current):
        assert launch_of(kernel, stream=stream_in(green(16))) == (green(16), 16)
        assert launch_of(kernel, stream=stream_in(PRIMARY)) == (PRIMARY, 128)
        assert driver().context() == current


@pytest.mark.parametrize("current", [0, PRIMARY, green(16)])
def test_with_no_context_on_the_tensors_device_the_primary_one_serves(kernel, current):
    with driver().inside(current):
        assert launch_of(kernel) == (current or PRIMARY, 16 if current == green(16) else 128)
        assert (launch_of(kernel, gpu=1), driver().context()) == ((101, 128), current)


def test_a_stream_of_another_device_is_refused(kernel):
    with pytest.raises(
        ValueError, match="the stream needs to be on device 0, as the tensors are, got device 1"
    ):
        launch_of(kernel, stream=stream_in(101))
    assert (driver().take(), driver().context()) == ([], 0)


def test_a_context_that_is_too_small_for_a_cluster_is_refused(kernel):
    for _ in range(2):
        with (
            driver().inside(green(1)),
            pytest.raises(RuntimeError, match=r"the 1 SMs .* a cluster of 2 x 384"),
        ):
            launch_of(kernel)
    assert launch_of(kernel) == (PRIMARY, 128)


def test_a_call_after_a_reset_loads_the_kernels_again(kernel):
    for current in (PRIMARY, 0, PRIMARY):
        with driver().inside(current):
            assert launch_of(kernel) == (PRIMARY, 128)
            driver().reset()


def test_a_call_straight_after_a_reset_is_refused(kernel, request):
    launch_of(kernel)
    request.addfinalizer(driver().reset)
    driver().library.cuDevicePrimaryCtxReset(0)
    with driver().inside(PRIMARY), pytest.raises(RuntimeError, match="one that was reset or destroyed"):
        launch_of(kernel)


@pytest.mark.parametrize("context", [PRIMARY, green(16)])
def test_memory_from_before_a_reset_or_of_another_context_is_refused(kernel, context):
    x, w, r = operands()
    kernel(x, w, r)
    driver().reset()
    driver().take()
    with driver().inside(context), driver_has(host_address=w.address):
        with pytest.raises(ValueError, match=r"\(%w\) needs memory that the stream's context can reach"):
            kernel(x, w, r)
        assert not driver().take()


def test_the_c_api_follows_the_same_rules(tmp_path):
    c_library, tensors = opened(gemm(), tmp_path), [*operands(), empty((256, 128))]
    arguments = c_library.arguments(SIZES, [described(each) for each in tensors])
    driver().take()
    with driver().inside(green(16)):
        codes = [c_library.launch(arguments, None, 0, stream).code for stream in (None, stream_in(PRIMARY))]
    driver().reset()
    codes.append(c_library.launch(arguments, None, 0, None).code)
    assert (codes, [each.context for each in driver().take()]) == ([0, 0, 0], [green(16), PRIMARY, PRIMARY])


@pytest.fixture
def older(request, monkeypatch):
    monkeypatch.setattr(gpus, "DRIVER", driver().path)
    driver().take()
    return as_revision_1(library(gemm(name=request.node.name)))


def test_an_older_entry_is_kept_from_another_context_s_default_stream(older):
    kernel = Kernel([older])
    for current in (0, PRIMARY, green(16, device=1)):
        with driver().inside(current):
            assert launch_of(kernel) == (PRIMARY, 128)
    with driver().inside(green(16)):
        with pytest.raises(RuntimeError, match="an older fgc saved it, so build it again"):
            launch_of(kernel)
        assert launch_of(kernel, stream=stream_in(PRIMARY)) == (PRIMARY, 128)


def test_an_older_entry_is_loaded_afresh_after_a_reset(older):
    kernel = Kernel([older])
    launch_of(kernel)
    driver().reset()
    assert [launch_of(kernel), launch_of(kernel)] == [(PRIMARY, 128)] * 2
    first, second = older.run.__self__._runs.values()
    assert first is not second


ARRAYS = """
import copy, ctypes, pickle, numpy as np, pytest
from fgc.runtime import DeviceArray, contexts, device, driver, graphs

mock, values = ctypes.CDLL("libcuda.so.1"), np.arange(6, dtype="float32").reshape(2, 3)
frees = ctypes.c_int.in_dll(mock, "free_count")
old = DeviceArray.from_numpy(values)
for other in (copy.copy(old), copy.deepcopy(old), pickle.loads(pickle.dumps(old))):
    assert other.address != old.address and np.array_equal(other.numpy(), values)
del other
assert frees.value == 3

def chosen(device, stream):
    with contexts.on(device, stream):
        return int(driver.cuda("cuCtxGetCurrent"))

with contexts.inside(driver.bindings().CUcontext(16100)):
    assert [chosen(0, 0), chosen(0, 1), chosen(1, 0), chosen(0, 24100 << 32)] == [16100, 16100, 101, 24100]
assert device.replay_seconds([lambda stream: None], 0, 2) == [[0, 0]]
streams = []
graphs.Graph(streams.append, 0, 0).launch()
assert streams == [77] and not graphs.is_capturing(0, 0)
ctypes.c_int.in_dll(mock, "capturing").value = 1
assert graphs.is_capturing(0, 0)

mock.cuDevicePrimaryCtxReset(0)
new = DeviceArray.from_numpy(values)
assert np.array_equal(new.numpy(), values)
for use in (old.numpy, old.__dlpack__):
    with pytest.raises(RuntimeError, match="its context was reset or destroyed"):
        use()
del old, use
assert frees.value == 3, "an address from before the reset may be another array's now"
"""


def test_device_arrays_and_timing_on_a_driver_from_before_12_8():
    environment = os.environ | {"LD_LIBRARY_PATH": timing._driver().name}
    command = [sys.executable, "-c", ARRAYS]
    done = subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
