"""The cases of test_contexts.py: `python context_cases.py CASE`, with a pickled kernel on standard input.

The kernel gives x wᵀ and its columns' sums. The values are small integers, so both are exact. A case goes on
after a step fails, so that one run reports them all.
"""

import contextlib
import importlib.util
import os
import pickle
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fgc.runtime import DeviceArray, Kernel, contexts
from fgc.runtime.driver import bindings, cuda
from fgc.runtime.native import load_library

kernel = pickle.load(sys.stdin.buffer)
X, W = (np.random.default_rng(rows).integers(-2, 3, (rows, 64)).astype("float16") for rows in (2304, 2048))
PRODUCT = X.astype("float32") @ W.astype("float32").T
DELAY_CYCLES = 400_000_000
failed = []


@contextlib.contextmanager
def step(name):
    print(name)
    try:
        yield
    except (Exception, pytest.fail.Exception):
        failed.append(name)
        print(f"FAILED: {name}\n{traceback.format_exc()}", file=sys.stderr)


def check(product, columns):
    assert (product == PRODUCT).all(), f"{(product != PRODUCT).mean():.1%} of the product is wrong"
    assert (columns.ravel() == PRODUCT.sum(0)).all(), "the sums are wrong"


def current():
    return int(cuda("cuCtxGetCurrent"))


def older():
    """The same code, labelled so that it gets the guards of kernels that older releases saved."""
    images = (library.image for library in kernel._libraries)
    return Kernel([load_library(image.replace(b'"entry": 2', b'"entry": 1')) for image in images])


def on_torch():
    import torch

    return torch, torch.tensor(X, device="cuda"), torch.tensor(W, device="cuda")


@contextlib.contextmanager
def made_current(green):
    green.set_context()
    try:
        yield
    finally:
        green.pop_context()


def is_ordered(torch, x, w, stream=None, explicit=False, call=kernel):
    """The call sees its stream's delayed write, the next work sees the call, and the host does not wait."""
    stream = stream or torch.cuda.current_stream()
    for delay in (1, DELAY_CYCLES):  # the first round loads the kernels and fills the memory pool
        with torch.cuda.stream(stream):
            late = torch.zeros_like(x)
            torch.cuda._sleep(delay)
            late.copy_(x)
        with contextlib.nullcontext() if explicit else torch.cuda.stream(stream):
            before = current()
            results = call(late, w, stream=stream if explicit else None)
            assert current() == before, "the thread's context changed"
        with torch.cuda.stream(stream):
            copies = [each.clone() for each in results]
            assert delay == 1 or not stream.query(), "the host waited"
            check(*(each.cpu().numpy() for each in copies))
            for each in results:
                each.zero_()
        del late, results, copies, each
    stream.synchronize()


def green_context(torch, count):
    return torch.cuda.green_contexts.GreenContext.create(num_sms=count, device_id=0)


def green_contexts():
    torch, x, w = on_torch()
    green, other, side = green_context(torch, 32), green_context(torch, 16), torch.cuda.Stream()
    torch.cuda.synchronize()
    with step("the first call is in a green context"), made_current(green):
        is_ordered(torch, x, w)
    with step("back in the primary context"):
        is_ordered(torch, x, w)
    with step("another green context"), made_current(other):
        is_ordered(torch, x, w)
    with step("a primary context's stream, under a green context"), made_current(green):
        is_ordered(torch, x, w, side, explicit=True)
    stream = green.Stream()
    for explicit in (False, True):
        with step(f"a green context's stream, {explicit=}"):
            is_ordered(torch, x, w, stream, explicit)
    with step("a green context's stream, from a new thread"), ThreadPoolExecutor(1) as pool:
        results = [torch.empty_like(each) for each in kernel(x, w)]
        torch.cuda.synchronize()
        pool.submit(kernel, x, w, out=results, stream=stream).result()
        stream.synchronize()
        check(*(each.cpu().numpy() for each in results))
    del other
    with step("a green context that takes a destroyed one's place"), made_current(green_context(torch, 24)):
        is_ordered(torch, x, w)


def small_green_contexts():
    torch, x, w = on_torch()
    for count in (32, 16, 8):
        with step(f"{count} SMs"), made_current(green_context(torch, count)):
            try:
                is_ordered(torch, x, w)
            except RuntimeError as refusal:
                print(refusal)
                assert "cannot hold a cluster of 8 x" in str(refusal)
    with step("the whole GPU"):
        is_ordered(torch, x, w)


def green_graph():
    torch, x, w = on_torch()
    green, graph, late = green_context(torch, 32), torch.cuda.CUDAGraph(), torch.zeros_like(x)
    with step("the first call is captured on a green context's stream"):
        with torch.cuda.graph(graph, stream=green.Stream()):
            results = kernel(late, w)
        late.copy_(x)
        torch.cuda.synchronize()
        graph.replay()
        torch.cuda.synchronize()
        check(*(each.cpu().numpy() for each in results))


def green_other_frameworks():
    torch, *_ = on_torch()
    green = green_context(torch, 32)
    with step("DeviceArray"), made_current(green):
        arrays = DeviceArray.from_numpy(X), DeviceArray.from_numpy(W)
        results = kernel(*arrays)
        check(*(each.numpy() for each in results))
    with step("DeviceArray on a green context's stream, through DLPack"):
        check(*(torch.from_dlpack(each).cpu().numpy() for each in kernel(*arrays, stream=green.Stream())))
    if importlib.util.find_spec("cupy"):
        import cupy

        x, w = cupy.asarray(X), cupy.asarray(W)
        cupy.cuda.Device().synchronize()
        with step("CuPy"):
            with made_current(green):
                before, results = current(), kernel(x, w)
                assert current() == before, "the thread's context changed"
                cuda("cuCtxSynchronize")
            check(*(each.get() for each in results))  # CuPy's own copy makes the primary context current


def older_entry():
    torch, x, w = on_torch()
    green, guarded = green_context(torch, 32), older()
    with step("the primary context"):
        is_ordered(torch, x, w, call=guarded)
    with step("a green context"), made_current(green), pytest.raises(RuntimeError, match="build it again"):
        guarded(x, w)


def with_new_arrays(call):
    arrays = DeviceArray.from_numpy(X), DeviceArray.from_numpy(W)
    check(*(each.numpy() for each in call(*arrays)))
    return arrays


def own_context():
    driver, handle = bindings(), contexts.handle_of(0)
    create = (None, 0, handle) if driver.CUDA_VERSION >= 13000 else (0, handle)
    for turn in range(2):  # the second may get the first's handle
        context = cuda("cuCtxCreate", *create)
        with step(f"own context {turn}"):
            with_new_arrays(kernel)
            assert not contexts.primary_is_active(0), "the primary context was started"
        cuda("cuCtxDestroy", context)
    with step("a thread that has no context"), ThreadPoolExecutor(1) as pool:
        arrays = pool.submit(with_new_arrays, kernel).result()
    cuda("cuCtxCreate", *create)
    with step("the primary context's memory, under another"):
        try:
            check(*(each.numpy() for each in kernel(*arrays)))
        except ValueError as refusal:
            print(refusal)
            assert "needs memory that the stream's context can reach" in str(refusal)


def reset(entry="current"):
    call = older() if entry == "older" else kernel
    arrays = with_new_arrays(call)
    for is_current in (False, True):
        if is_current:
            cuda("cuCtxSetCurrent", contexts.primary(0))
        cuda("cuDevicePrimaryCtxReset", contexts.handle_of(0))
        with step(f"arrays from before a reset, {is_current=}"), pytest.raises(ValueError, match="was reset"):
            call(*arrays)
        with step(f"new arrays, {is_current=}"):
            arrays = with_new_arrays(call)
            check(*(each.numpy() for each in call(*arrays)))  # the old ones are now collected


def stale_tensors():
    torch, x, w = on_torch()
    results = kernel(x, w)
    torch.cuda.synchronize()
    cuda("cuDevicePrimaryCtxReset", contexts.handle_of(0))
    for name in ("straight after a reset", "once the context is back"):
        with step(name):
            with pytest.raises((RuntimeError, ValueError), match=r"reset|destroyed") as refusal:
                kernel(x, w, out=results)
            print(refusal.value)
        contexts.primary(0)
    with step("new arrays"):
        with_new_arrays(kernel)


def no_memory():
    torch, x, w = on_torch()

    def shrunk(size):
        view = torch.cat([x, x])[len(x) :]
        view.untyped_storage().resize_(size)
        return view

    with torch._subclasses.FakeTensorMode():
        fake = torch.empty(2 * len(X), 64, dtype=torch.float16, device="cuda")[len(X) :]
    functional = torch._to_functional_tensor(shrunk(2 * X.nbytes))
    for name, bad in {
        "freed": shrunk(0),
        "shrunk": shrunk(512),
        "fake": fake,
        "functional": functional,
    }.items():
        with (
            step(name),
            pytest.raises((ValueError, TypeError), match=r"\(%x\) needs (memory|a storage|a dense)"),
        ):
            kernel(bad, w)
    with step("the context lives, and tensors take the fast path"):
        check(*(each.cpu().numpy() for each in kernel(x, w)))
        assert type(sys.modules["fgc.runtime.frameworks"].framework_of(x)).__name__ == "_ExchangingTorch"


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print("failed:", failed)
    os._exit(bool(failed))  # PyTorch does not outlive a reset quietly
