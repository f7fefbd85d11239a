import os
import sys
import zlib

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if "PYTEST_XDIST_WORKER" in os.environ:
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, "1")


_SLOW = (
    "evt",
    "contexts",
    "cpp_example",
    "large",
    "torch_",
    "tuning",
    "every_batch_size",
    "blackwell",
    "selftest",
    "on_hopper",
)
_ONE_IN = 7


def pytest_collection_modifyitems(config, items):
    """With FGC_TEST_SAMPLE set, keeps a fixed share of the quick tests: about three minutes on 16 cores."""
    if os.environ.get("FGC_TEST_SAMPLE"):
        quick = (item for item in items if not any(word in item.nodeid for word in _SLOW))
        items[:] = [item for item in quick if zlib.crc32(item.nodeid.encode()) % _ONE_IN == 0]


def pytest_report_header():
    import under_test

    gpu = f"an sm_{under_test.GPU} GPU" if under_test.GPU else "no GPU"
    return f"fgc: {under_test.BACKEND} kernels for {under_test.ARCH}, on {gpu}"


def pytest_runtest_logfinish():
    """A fault on the device ruins the process. Ending an xdist worker gets the next tests a new one."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized() and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
