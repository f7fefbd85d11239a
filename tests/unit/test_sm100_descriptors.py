"""The descriptors of fgc's SM100 mainloop and the emulator's tensor memory, against CUTLASS's headers."""

import collections
import subprocess
from pathlib import Path

from emulator.tensor_memory import loaded_places, scale_place
from fgc.backends.cutedsl.core import tcgen05
from fgc.backends.cutedsl.mainloop import sm90_operands
from fgc.backends.evt import toolkit
from fgc.backends.layout import wgmma


def test_descriptors_and_layouts_are_cutlass_s(tmp_path, monkeypatch):
    """It is one test, so that one process builds the reference."""
    source, program = Path(__file__).parents[1] / "sm100_reference.cpp", tmp_path / "reference"
    flags = "-std=c++17", "-w", "-cudart=none", "-cudadevrt=none", f"-I{toolkit.cutlass()}"
    subprocess.run([toolkit.nvcc().path, *flags, source, "-o", program], check=True)
    cases = collections.defaultdict(list)
    for kind, *fields in map(str.split, subprocess.check_output([program], text=True).splitlines()):
        cases[kind].append([int(each) if each.isdigit() else each for each in fields])
    assert all(cases[kind] for kind in ("instruction", "matrix", "load", "accumulator", "scale"))

    for a, b, rows, columns, *k_major, block, first, word in cases["instruction"]:
        mma = tcgen05.Mma(rows // 128, rows, columns, (a, b), k_major, block or None)
        assert mma.descriptor(first) == word, mma

    monkeypatch.setattr(sm90_operands, "constant", lambda number, _: number)
    monkeypatch.setattr(sm90_operands.ptx, "join", lambda low, high: low | high << 32)
    for size, k_major, rows, step, word in cases["matrix"]:
        operand = sm90_operands.OperandTile(rows, 1, k_major, 1, 128 // size)
        descriptors = [operand.descriptor(0, 0, i) | tcgen05.DESCRIPTOR_VERSION for i in range(4)]
        assert descriptors == [word + i * step // 16 for i in range(4)], operand
    assert cases["atom"] == [[tcgen05.SCALES_DESCRIPTOR]]

    for columns, lane, register, *place in cases["load"]:
        assert list(wgmma(64, columns, 1).position(0, lane, register)) == place
        assert [each[register, lane] for each in loaded_places(columns)] == place
    assert all(each[:2] == each[2:] for each in cases["accumulator"])
    for row, number, *place in cases["scale"]:
        assert [*scale_place(row), number] == place
