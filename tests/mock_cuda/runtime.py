"""Runs the host code of an EVT build without a GPU, on a mock of the CUDA runtime."""

import ctypes
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fgc.backends.host import build, tables
from fgc.runtime import Kernel
from fgc.runtime.native import load_library

from . import driver

_MAP_MARK = 0x70614D


class Map(NamedTuple):
    address: int
    shape: tuple
    strides: tuple


class Started(NamedTuple):
    maps: list
    grid: tuple
    cluster: tuple
    threads: int
    stream: int
    parameter: bytes

    def bit_85(self):
        """Of each tensor map that reached the kernel, by its tensor's address."""
        words = memoryview(self.parameter).cast("Q")
        starts = [i for i in range(len(words) - 2) if words[i + 2] == _MAP_MARK]
        return {words[i]: words[i + 1] >> 21 for i in reversed(starts)}  # later ones may be the stack's


class Runtime:
    """`code` is the object that nvcc built for the plan. The mock driver's GPUs are taken to suit it."""

    def __init__(self, plan, code, folder):
        path = str(folder / "libmockrt.so")
        source = Path(__file__).with_name("libcudart.c")
        subprocess.run(["gcc", "-O1", "-shared", "-fPIC", source, "-o", path], check=True)
        self._library, plan = ctypes.CDLL(path), replace(plan, arch="sm_90a")
        starts = (tables.KernelCode(f"fgc_start_{i}") for i in range(len(plan.launches)))
        kernels = [tables.KernelCode("copy", b"copy\0"), *starts]
        text = tables.generate_tables(plan, kernels).replace(tables.DRIVER, driver().path)
        objects = [build.plan_object(plan, kernels, {"tables.c": text.encode()}), build.build_entry(), code]
        self.kernel = Kernel([load_library(build.link_library(objects, [path, "-lstdc++", "-lm"]))])
        self.symbol = ctypes.addressof(ctypes.c_char.in_dll(self._library, "symbol"))

    def _words(self, name, count=1):
        return (ctypes.c_int64 * count).in_dll(self._library, name)

    def call(self, *args, **options):
        """The results, and how the one GEMM was started."""
        count, launched = self._words("map_count"), self._words("launched", 11)
        count[0] = launched[10] = 0
        results = self.kernel(*args, **options)
        assert launched[10] == 1 and launched[7] <= launched[8] <= 227 * 1024
        assert not self._words("refused_maps")[0]
        words = self._words("maps", 64 * 12)
        records = (words[12 * i : 12 * i + 12] for i in range(count[0]))
        maps = [Map(each[0], tuple(each[3 : 3 + each[2]]), tuple(each[8 : 7 + each[2]])) for each in records]
        grid, cluster = tuple(launched[:3]), tuple(launched[3:6])
        return results, Started(
            maps, grid, cluster, launched[6], launched[9], bytes(self._words("parameter", 1024))
        )
