"""What each kernel takes of local memory and of the instruction cache, as its cubin records it."""

import re
import struct
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ...passes.schedule.built_tiles import Footprint

_CUBIN = re.compile(rb"(?s)\x7fELF.{14}\xbe\x00")
"""The start of an ELF file whose machine is EM_CUDA."""
_STACK_SIZE = re.compile(rb"(?s)\x04\x12\x08\x00(.{8})")
"""A record of `.nv.info`: a format byte, the attribute, a length of 8, a symbol's number and its value."""
_WGMMA_OPCODES, _WARPGROUP_OPCODE = (0x9F0, 0xDF0, 0x9F1, 0x9F3), 0x9C5
"""The low 12 bits of SM90's HGMMA, with A in shared memory and in registers, IGMMA and QGMMA, and of
WARPGROUP, which is their fence and their wait."""


class _Section(NamedTuple):
    name: str
    contents: memoryview


def _sections(elf: memoryview) -> list[_Section]:
    table, entry_bytes, count, names_index = struct.unpack_from("<Q10xHHH", elf, 0x28)
    headers = [struct.unpack_from("<I20xQQ", elf, table + i * entry_bytes) for i in range(count)]
    contents = [elf[offset : offset + size] for _, offset, size in headers]
    names = bytes(contents[names_index])
    return [
        _Section(names[start : names.index(0, start)].decode(), each)
        for (start, _, _), each in zip(headers, contents, strict=True)
    ]


def _is_serialised(code: memoryview) -> bool:
    """A mainloop has at least two MMAs to one fence and one wait, unless ptxas gave each MMA its own."""
    counts = Counter(low & 0xFFF for (low,) in struct.iter_unpack("<H14x", code))
    return counts[_WARPGROUP_OPCODE] > 1.5 * sum(counts[each] for each in _WGMMA_OPCODES) > 0


def _kernels(elf: memoryview) -> Iterator[tuple[str, Footprint]]:
    sections = _sections(elf)
    by_name = dict(sections)
    section_of_symbol = [index for (index,) in struct.iter_unpack("<6xH16x", by_name[".symtab"])]
    for record in _STACK_SIZE.findall(by_name.get(".nv.info", b"")):
        symbol, stack_bytes = struct.unpack("<II", record)
        name, code = sections[section_of_symbol[symbol]]
        yield name.removeprefix(".text."), Footprint(stack_bytes, len(code), _is_serialised(code))


def footprints(image: bytes) -> dict[str, Footprint]:
    """By symbol, for the kernels of a cubin, or of the cubins in an object file or a library."""
    cubins = (memoryview(image)[found.start() :] for found in _CUBIN.finditer(image))
    return dict(kernel for cubin in cubins for kernel in _kernels(cubin))


def local_bytes(image: bytes) -> int | None:
    """The most that a thread of any kernel keeps on its stack, where spilled registers go.

    None if no cubin shows but that of the strided copy, which every library holds.
    """
    sizes = [each.stack_bytes for each in footprints(image).values()]
    return max(sizes) if len(sizes) > 1 else None


def spill_report(count: int | None) -> str:
    if count is None:
        return "spills unknown"
    return f"spills {count} bytes a thread" if count else "no spills"
