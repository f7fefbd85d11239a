import os
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if "PYTEST_XDIST_WORKER" in os.environ:
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, "1")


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
