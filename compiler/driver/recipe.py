"""What a kernel keeps of `compile`'s arguments, so that it and its copies can build further variants."""

import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...backends.targets import own_arch
from ...backends.variant import Variant, unpack_layouts
from ...runtime.native import Library, Wanted, load_library
from ...runtime.saved import check_version
from ..syntax.parser import parse
from ..tuning import file
from .choice import program_on
from .program import Program
from .variants import GivenShapes, Variants

_VERSION = 1
_OPTIONS = ("fast_math", "schedule", "batch_invariant")
_CHOICES = ("arch", "backend", "why_not_tcgen05")


class Recipe:
    """A kernel's builder. Pickles name this class, and hold plain values alone."""

    def __init__(
        self,
        programs: Sequence[Program],
        shapes: GivenShapes,
        tuning: Path | None,
        any_gpu: bool,
        backend: str | None,
    ) -> None:
        """With `any_gpu`, one that `programs` lack gets a program too, by `backend` or else by the best."""
        self._programs = {each.target.runs_on: each for each in programs}
        self._shapes, self._any_gpu, self._backend = shapes, any_gpu, backend
        self._known = {on: Variants(each, shapes, tuning) for on, each in self._programs.items()}
        self._entries, self._libraries = None, dict[tuple[str, Variant], Library]()
        if tuning:
            name = programs[0].function.sym_name
            self._entries = [dataclasses.asdict(each) for each in file.read(tuning) if each.name == name]

    def targets(self) -> list[Variants]:
        return [variants for capability in self._programs if (variants := self.variants_on(capability))]

    def variants_on(self, capability: int) -> Variants | None:
        """What to build for GPUs of a compute capability, or None if the kernel is not for them."""
        if capability not in self._programs and self._any_gpu and own_arch(capability):
            like = dataclasses.replace(next(iter(self._programs.values())), why_not_tcgen05=None)
            self._programs[capability] = program_on(capability, like, self._backend)
        if capability in self._programs and capability not in self._known:
            self._known[capability] = self._variants_of(self._programs[capability])
        return self._known.get(capability)

    def _variants_of(self, program: Program) -> Variants:
        """The tuning file may have changed or gone by now, so its entries come from what was kept."""
        if self._entries is None:
            return Variants(program, self._shapes, None)
        with tempfile.NamedTemporaryFile("w", prefix="fgc-", suffix=".tuning.json") as kept:
            kept.write(file.text_of(self._entries))
            kept.flush()
            return Variants(program, self._shapes, kept.name)

    def __call__(self, capability: int, call: Wanted | None) -> Library | None:
        if not (variants := self.variants_on(capability)):
            return None
        variant = variants.for_call(call.sizes, unpack_layouts(call.layouts)) if call else variants.general
        return self.library(variants.program, variant)

    def library(self, program: Program, variant: Variant) -> Library:
        if (program.arch, variant) not in self._libraries:
            self._libraries[program.arch, variant] = load_library(program.image(variant))
        return self._libraries[program.arch, variant]

    def __deepcopy__(self, _: object) -> "Recipe":
        return self  # it changes only in what it remembers

    def __getstate__(self) -> dict[str, Any]:
        programs = list(self._programs.values())
        return {
            "version": _VERSION,
            "program": programs[0].text,
            "options": {name: getattr(programs[0], name) for name in _OPTIONS},
            "targets": [{name: getattr(each, name) for name in _CHOICES} for each in programs],
            "shapes": self._shapes,
            "tuning": self._entries,
            "any_gpu": self._any_gpu,
            "backend": self._backend,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version("the pickled kernel", state.get("version"), _VERSION)
        module = parse(state["program"])
        targets = ({name: each.get(name) for name in _CHOICES} for each in state["targets"])
        programs = [Program(module, **state["options"], **choices) for choices in targets]
        self._programs, self._known = {each.target.runs_on: each for each in programs}, {}
        self._shapes, self._entries = state["shapes"], state["tuning"]
        self._libraries = {}
        self._any_gpu, self._backend = state["any_gpu"], state["backend"]
