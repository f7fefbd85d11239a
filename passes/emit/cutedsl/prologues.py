"""Prints a `tile.prologue` as a function of its own, which gives the operand's elements in pairs."""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from ....backends.prologue import INTEGER_BASES, InputBox
from ....dialects import epi, tile
from ....dialects.core.factors import Factor
from ....dialects.core.types import Element, type_of
from ...schedule.prologues import is_staged, k_runs, never_wraps
from ..launching import GemmLaunch
from . import pairs
from .mapped_boxes import mapped_box
from .nibbles import nibble_load
from .printer import BodyPrinter


def print_prologue(
    outer: BodyPrinter, launch: GemmLaunch, op: tile.PrologueOp, boxes: Sequence[InputBox]
) -> None:
    """`boxes` are those of its staged loads."""
    printer = _ProloguePrinter(outer, launch, op, boxes)
    for each in op.body.ops:
        if not isinstance(each, tile.YieldOp):
            printer.op(each)
    operand, *terms = op.yielded
    returned = [printer.paired(operand), *map(printer.value, terms)]
    name = outer.fresh(f"prologue_{op.sym_name}")
    body = [*printer.lines, f"return [{', '.join(returned)}]"]
    outer.lines += [f"def {name}(t):", *(f"    {line}" for line in body)]
    call = f"t.prologue({op.row!r}, {name})"
    if terms:
        outer.define_all(op.results[1:], call)
    else:
        outer.lines.append(call)


class _ProloguePrinter(BodyPrinter):
    """It shares the kernel's parameters and names."""

    def __init__(
        self, outer: BodyPrinter, launch: GemmLaunch, op: tile.PrologueOp, boxes: Sequence[InputBox]
    ) -> None:
        super().__init__(op, outer.fast_math, outer.tile)
        self.sizes, self.buffers, self._outer = outer.sizes, outer.buffers, outer
        self._boxes = dict(zip(filter(is_staged, op.all(tile.LoadOp)), boxes, strict=True))
        found = {load: mapped_box(launch, op, load, box) for load, box in self._boxes.items()}
        self._mapped = {load: each for load, each in found.items() if each}
        self._boxes |= {load: each.box for load, each in self._mapped.items()}
        self._runs, self._element = k_runs(op), type_of(op.yielded[0]).element

    def fresh(self, hint: str | None) -> str:
        return self._outer.fresh(hint)

    def function(self, op: epi.PointwiseOp) -> str:
        """Every tile computes the operand again, and all must get the same bits."""
        name = super().function(op)
        return {"mul": "unfused_mul", "shr": "foldable_shr"}.get(name, name)

    def is_slowest(self, factor: Factor) -> bool:
        return never_wraps(factor, self.kernel.domain)

    def load_options(self, op: tile.LoadOp) -> list[str]:
        options = [f"box={self._boxes[op]!r}"] if op in self._boxes else []
        if mapped := self._mapped.get(op):
            at = ", ".join(self.position(axis, wide=False) for axis in mapped.coordinates)
            options.append(f"mapped=({mapped.view}, lambda at: [{at}])")
        return options

    def _named(self, text: str) -> str:
        self.lines.append(f"{(name := self.fresh('pair'))} = {text}")
        return name

    def _varies(self, value: SSAValue) -> bool:
        """Whether the two elements of a pair may differ."""
        return self._runs.get(value, 0) % 2 == 1

    def _rounded(self, node: str) -> str:
        return self._named(f't.paired(pairs.rounded, {node}, "{self._element}")')

    def paired(self, value: SSAValue) -> str:
        """For a value of the operand's type."""
        source = pairs.unconverted(value)
        rounds = pairs.mnemonic(source) == "cast" and type_of(source).element is self._element
        product = pairs.unconverted(pairs.operands(source)[0]) if rounds else source
        if pairs.mnemonic(product) == "mul" and type_of(product).element is Element.f32:
            a, b = pairs.operands(product)
            if pairs.is_exact(a, self._element) and pairs.is_exact(b, self._element):
                return self._named(f't(pairs.mul, {self.paired(a)}, {self.paired(b)}, "{self._element}")')
        if self._varies(source):
            if type_of(source).element is Element.f4E2M1FN and (nibbles := self._nibbles(source)):
                return self._named(f't.nibbles(pairs.widened_nibbles, {nibbles}, "{self._element}")')
            if type_of(source).element in pairs.MINIFLOATS:
                return self._named(f't.paired(pairs.widened, {self.value(source)}, "{self._element}")')
            if name := self._integers(source):
                return name
        elif (type_of(source).element, self._element) == (Element.f8E8M0FNU, Element.bf16):
            return self._named(f"t(pairs.power_of_two, {self.value(source)})")
        return self._rounded(self.value(source))

    def _nibbles(self, value: SSAValue) -> str | None:
        """The load that has a value's low 4 bits, if they lie there in the order of K."""
        load = nibble_load(value, self._boxes)
        return load and self.value(load.result)

    def _biased(self, field: SSAValue, least: int, bits: int) -> str:
        """The floats `base + field - least`, for a field whose values span so many bits."""
        if bits == 4 and least % 8 == 0 and (nibbles := self._nibbles(field)):
            return self._named(f't.nibbles(pairs.biased_nibbles, {nibbles}, {least % 16}, "{self._element}")')
        raised = self._low_bits(field, bits)
        raised = f't(scalar.sub, {raised}, t.constant({least}, "i32"))' if least else raised
        return self._named(f't.paired(pairs.biased, {raised}, {bits}, "{self._element}")')

    def _low_bits(self, value: SSAValue, bits: int) -> str:
        """An i32 that agrees with an integer in so many bits. It leaves out masks that keep those."""
        given, whole = pairs.operands(value), (1 << bits) - 1
        if isinstance(value.owner, tile.PickOp) and len(given) == 3:
            choices = ", ".join(self._low_bits(each, bits) for each in given[1:])
            return f"t(scalar.pick, {self.value(given[0])}, {choices})"
        for masked, mask in (given, given[::-1]) if pairs.mnemonic(value) == "and" else ():
            if isinstance(mask.owner, epi.ConstantOp) and int(mask.owner.attr("value")) & whole == whole:
                return self._low_bits(masked, bits)
        if type_of(value).element is Element.i64:  # a cast would saturate
            return f"t(narrow, {self.value(value)})"
        return self.value(value, Element.i32)

    def _integers(self, value: SSAValue) -> str | None:
        """A narrow integer, plus or minus another that the pair shares, as the difference of two floats."""
        element, base = self._element, INTEGER_BASES[str(self._element)]
        forms: list[tuple[SSAValue, SSAValue | None]] = [(value, None)]
        if (name := pairs.mnemonic(value)) in ("add", "sub") and pairs.integer_bounds(value):
            a, b = pairs.operands(value)
            forms = [(a, b), *[(b, a)] * (name == "add"), *forms]
        for field, shared in forms:
            field = pairs.unconverted(field)
            if (own := pairs.narrow_bounds(field, element)) is None:
                continue
            least, bits = own[0], (own[1] - own[0]).bit_length()
            offset = f't.constant({base - least}, "f32")'
            if shared:
                bounds = pairs.integer_bounds(shared)
                if self._varies(shared) or not bounds or abs(base - least) + max(map(abs, bounds)) > 2 * base:
                    continue
                opposite = "sub" if name == "add" else "add"
                offset = f"t(scalar.{opposite}, {offset}, {self.value(shared, Element.f32)})"
            biased = self._biased(field, least, bits)
            return self._named(f't(pairs.sub, {biased}, {self._rounded(offset)}, "{element}")')
        return None
