"""From a plan to its shared library, through the cache."""

import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from ...backends.cutedsl import build as device
from ...backends.evt import build as evt
from ...backends.host import build as host
from ...backends.host.tables import KernelCode
from ...backends.plan import Plan
from ...backends.targets import TARGETS
from ...passes.schedule.built_tiles import Footprint
from .cache import Entry
from .cubins import footprints


def entry_object() -> bytes:
    entry = Entry("objects", host.fingerprint())
    return entry.read() or entry.write(host.build_entry())


def _cubins(sources: Sequence[str], arch: str) -> list[bytes]:
    entries = {source: Entry("cubins", device.fingerprint(), TARGETS[arch], source) for source in sources}
    cubins = {source: cubin for source, entry in entries.items() if (cubin := entry.read())}
    if missing := [source for source in entries if source not in cubins]:
        for source, cubin in zip(missing, device.build_cubins(missing, arch), strict=True):
            cubins[source] = entries[source].write(cubin)
    return [cubins[source] for source in sources]


def _evt_object(plan: Plan) -> bytes:
    source = "\n\n".join(launch.source for launch in plan.launches if not launch.is_cutedsl)
    machine = TARGETS[plan.arch].machine
    entry = Entry("objects", evt.fingerprint(), machine, source)
    return entry.read() or entry.write(evt.build_object(source, machine))


def _evt_numbers(plan: Plan) -> list[int | None]:
    """Each launch's number among the C++ kernels, if it is one."""
    numbers = itertools.count()
    return [None if launch.is_cutedsl else next(numbers) for launch in plan.launches]


def launch_footprints(plan: Plan) -> list[Footprint | None]:
    """Builds each launch's kernel. The cache then has it for `build_library`."""
    if plan.backend == "evt":
        kernels = footprints(_evt_object(plan)).items()
        namespaces = (f"kernel{number}" for number in _evt_numbers(plan))
        mangled = (f"{len(name)}{name}9Arguments" for name in namespaces)
        return [next((each for symbol, each in kernels if name in symbol), None) for name in mangled]
    _, *cubins = _cubins([device.COPY_SOURCE, *(launch.source for launch in plan.launches)], plan.arch)
    return [next(iter(footprints(cubin).values()), None) for cubin in cubins]


def build_library(plan: Plan) -> bytes:
    return host.link_library(*build_objects(plan, {}))


def build_objects(plan: Plan, extra: Mapping[str, bytes]) -> tuple[list[bytes], list[str]]:
    """A variant's objects, and the libraries that they need. `extra` has further C files, by name."""
    numbers = _evt_numbers(plan)
    is_evt = any(number is not None for number in numbers)
    libraries = evt.libraries() if is_evt else []
    with ThreadPoolExecutor(2) as pool:
        objects = [pool.submit(entry_object), *([pool.submit(_evt_object, plan)] if is_evt else [])]
        sources = [launch.source for launch in plan.launches if launch.is_cutedsl]
        cubins = _cubins([device.COPY_SOURCE, *sources], plan.arch)
    built = (KernelCode(device.kernel_name(cubin), cubin) for cubin in cubins)
    kernels = [next(built) if each is None else KernelCode(f"fgc_start_{each}") for each in (None, *numbers)]
    tables = host.plan_object(plan, kernels, extra)
    return [tables, *(each.result() for each in objects)], libraries
