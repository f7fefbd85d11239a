"""Writes a `Plan` as the C tables of plan.h. Names from the program appear only in string literals."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...dialects.core.dims import Dim, bindings, total
from ...dialects.core.types import TensorType, stored_shape
from ...runtime.elements import STORAGE
from ...runtime.native import ENTRY_REVISION, Parameter
from ..plan import Buffer, Launch, LayoutCheck, Plan, View
from ..targets import TARGETS
from ..variant import pack_layouts
from .size_expressions import Sizes

DRIVER = "libcuda.so.1"
EXTENT_LIMIT = 2**31 - 2**16 - 1


class KernelCode(NamedTuple):
    """A cubin and its kernel's name, or the name of a host function that starts the kernel."""

    name: str
    cubin: bytes | None = None


def cubin_file(index: int) -> str:
    """The file that the tables embed for a kernel. The copy kernel is 0, and the launches follow."""
    return f"kernel{index}.cubin"


def generate_tables(plan: Plan, kernels: Sequence[KernelCode]) -> str:
    return _Tables(plan).source(kernels)


def _string(text: str) -> str:
    return '"' + "".join(_character(byte) for byte in text.encode()) + '"'


def _character(byte: int) -> str:
    return chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"


def _struct(**fields: object) -> str:
    texts = (
        f".{name} = {int(value) if isinstance(value, bool) else value}" for name, value in fields.items()
    )
    return f"{{{', '.join(texts)}}}"


def _array(element: str, items: Iterable[object], separator: str = ", ") -> str:
    body = separator.join(map(str, items))
    return f"(const {element}[]){{{body}}}" if body else "0"


def _table(element: str, rows: Iterable[str]) -> str:
    return _array(element, (f"\n  {row}" for row in rows), ",")


def _stored_shape(buffer: Buffer) -> tuple[Dim, ...]:
    return stored_shape(buffer.element, buffer.shape or ())


class _Tables:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._arguments = [buffer for buffer in plan.buffers if buffer.role == "argument"]
        self._tensor_count = sum(buffer.role != "workspace" for buffer in plan.buffers)
        self._bindings = bindings([buffer.shape for buffer in self._arguments])
        self._sizes = Sizes(plan, self._bindings)
        self._slot = self._sizes.slot

    def _slots(self, sizes: Iterable[Dim | str]) -> str:
        return _array("slot", map(self._slot, sizes))

    def _parameter(self, index: int) -> Parameter:
        buffer, count = self._plan.buffers[index], len(self._arguments)
        name = buffer.name.removeprefix("%")[:100]
        label = f"argument {index} (%{name})" if index < count else f"result {index - count}"
        if buffer.shape is None:
            return Parameter(label, str(buffer.element), str(buffer.element), None)
        type_text = str(TensorType.of(buffer.element, buffer.shape))
        return Parameter(label, type_text, str(buffer.element), len(buffer.shape))

    def _description(self) -> str:
        plan, count = self._plan, len(self._arguments)
        parameters = [dataclasses.asdict(self._parameter(index)) for index in range(self._tensor_count)]
        description = {
            "entry": ENTRY_REVISION,
            "name": plan.name,
            "arch": plan.arch,
            "capability": TARGETS[plan.arch].runs_on,
            "backend": plan.backend,
            "sizes": list(self._bindings),
            "launches": sum(not launch.only_copies for launch in plan.launches),
            "arguments": parameters[:count],
            "results": parameters[count:],
        }
        return f"const char fgc_description[] = {_string(json.dumps(description))};\n"

    def _buffer(self, index: int) -> str:
        buffer, parameter = self._plan.buffers[index], self._parameter(index)
        storage = STORAGE[parameter.element]
        return _struct(
            label=_string(parameter.label),
            type=_string(parameter.type),
            code=storage.code,
            bits=storage.bits,
            packed=buffer.element.is_packed,
            rank=-1 if parameter.rank is None else parameter.rank,
            shape=self._slots(_stored_shape(buffer)),
        )

    def _binding_rows(self) -> list[str]:
        rows = []
        for name, binding in self._bindings.items():
            scale = _stored_shape(self._arguments[binding.argument])[binding.axis].factored()[0]
            rows.append(
                _struct(
                    size=self._slot(name),
                    buffer=binding.argument,
                    axis=binding.axis,
                    numerator=scale.denominator,
                    denominator=scale.numerator,
                )
            )
        return rows

    def _condition(self, kind: str, size: Dim, other: Dim | int) -> str:
        names = (size.names | Dim.of(other).names) & self._bindings.keys()
        blamed = min((self._bindings[name].argument for name in names), default=-1)
        text = f"{size}, which {other} limits," if Dim.of(other).names else str(size)
        return _struct(
            kind=kind, size=self._slot(size), other=self._slot(other), text=_string(text), buffer=blamed
        )

    def _condition_rows(self) -> list[str]:
        facts = self._plan.facts
        divisors = [(dim, dim.factored()[0].denominator) for dim in facts.exact]
        sums = (each.as_sum for each in facts.nonnegative)
        return [
            *(self._condition("AT_MOST", total(s.subtracted), total(s.added)) for s in sums if s),
            *(self._condition("MULTIPLE_OF", dim * divisor, divisor) for dim, divisor in divisors),
            *(self._condition("AT_MOST", Dim.of(name), bound) for name, bound in facts.bounds.items()),
        ]

    def _view(self, view: View) -> str:
        pieces = [
            _struct(dim=dim, axis=piece.axis, step=self._slot(piece.step), size=self._slot(piece.size))
            for dim, run in enumerate(view.dims)
            for piece in reversed(run)
        ]
        return _struct(
            buffer=view.buffer,
            rank=len(view.dims),
            written=view.written,
            tf32=view.tf32,
            clipped=view.clipped,
            shortened=view.shortened,
            added=view.added,
            optional=view.optional,
            l2_promotion=view.l2_promotion,
            swizzle=view.swizzle,
            row_step=view.row_step,
            box=f"{{{', '.join(map(str, view.box))}}}",
            origin=self._slots(view.origin),
            piece_count=len(pieces),
            pieces=_array("plan_piece", pieces),
        )

    def _layout_check(self, check: LayoutCheck) -> str:
        transposed, unaligned = (flag.bit if flag else -1 for flag in (check.transposed, check.unaligned))
        view = self._view(check.view)
        return _struct(
            view=view, transposed_bit=transposed, unaligned_bit=unaligned, transposes=check.transposes
        )

    def _launch(self, index: int, launch: Launch) -> str:
        buffer_words = sum(1 + len(self._plan.buffers[buffer].shape or ()) for buffer in launch.buffers)
        return _struct(
            kernel=f"&kernels[{index + 1}]",
            work=self._slot(launch.work),
            spread=self._slot(launch.spread),
            most_clusters=launch.most_clusters or EXTENT_LIMIT,
            only_copies=int(launch.only_copies),
            first_view=sum(len(earlier.views) for earlier in self._plan.launches[:index]),
            view_count=len(launch.views),
            size_count=len(launch.sizes),
            buffer_count=len(launch.buffers),
            word_count=len(launch.sizes) + buffer_words + 1,
            limit_count=len(launch.limited),
            sizes=self._slots(launch.sizes),
            buffers=_array("int", launch.buffers),
            views=_table("plan_view", map(self._view, launch.views)),
            limits=_table(
                "plan_condition", (self._condition("AT_MOST", d, EXTENT_LIMIT) for d in launch.limited)
            ),
        )

    def _kernels(self, kernels: Sequence[KernelCode]) -> str:
        shapes = [
            (256, 1, 0),
            *((each.threads, each.cluster, each.shared_bytes) for each in self._plan.launches),
        ]
        embedded, rows = [], []
        for index, (kernel, (threads, cluster, shared_bytes)) in enumerate(zip(kernels, shapes, strict=True)):
            if kernel.cubin is None:
                embedded.append(f"const char *{kernel.name}(const void *, int64_t, int, void *);\n")
            else:
                embedded.append(f'EMBED(cubin{index}, "{cubin_file(index)}");\n')
            row = _struct(
                name=_string(kernel.name),
                **({"start": kernel.name} if kernel.cubin is None else {"cubin": f"cubin{index}"}),
                threads=threads,
                cluster=cluster,
                shared_bytes=shared_bytes,
            )
            rows.append(f"  {row},\n")
        return f"{''.join(embedded)}\nstatic const plan_kernel kernels[] = {{\n{''.join(rows)}}};\n"

    def source(self, kernels: Sequence[KernelCode]) -> str:
        plan = self._plan
        conditions = self._condition_rows()
        paddings = [_struct(buffer=each.buffer, written=self._slot(each.written)) for each in plan.paddings]
        fields = {
            "name": _string(plan.name),
            "arch": _string(plan.arch),
            "driver": _string(DRIVER),
            "capability": TARGETS[plan.arch].runs_on,
            "argument_count": len(self._arguments),
            "tensor_count": self._tensor_count,
            "buffer_count": len(plan.buffers),
            "total_rank": sum(len(buffer.shape or ()) for buffer in plan.buffers),
            "view_count": sum(len(launch.views) for launch in plan.launches),
            "binding_count": len(self._bindings),
            "condition_count": len(conditions),
            "in_place_count": len(plan.in_place),
            "padding_count": len(paddings),
            "launch_count": len(plan.launches),
            "kernel_count": len(kernels),
            "buffers": _table("plan_buffer", map(self._buffer, range(len(plan.buffers)))),
            "bindings": _table("plan_binding", self._binding_rows()),
            "conditions": _table("plan_condition", conditions),
            "in_place": _array(
                "plan_alias", (_struct(result=r, argument=a) for r, a in sorted(plan.in_place))
            ),
            "paddings": _table("plan_padding", paddings),
            "launches": _table("plan_launch", (self._launch(*each) for each in enumerate(plan.launches))),
            "kernels": "kernels",
            "layouts": pack_layouts(plan.layouts),
            "tuned_count": len(plan.tuned_shapes),
            "tuned_sizes": _array(
                "int64_t", (dict(each)[n] for each in plan.tuned_shapes for n in self._bindings)
            ),
            "layout_check_count": len(plan.layout_checks),
            "layout_checks": _table("plan_layout_check", map(self._layout_check, plan.layout_checks)),
        }
        functions, texts = self._sizes.finish()
        fields |= {"size_count": len(texts), "size_texts": _array("char *const", map(_string, texts))}
        tables = "".join(f".{name} = {value},\n" for name, value in fields.items())
        parts = [
            '#include <math.h>\n\n#include "plan.h"\n',
            self._description(),
            self._kernels(kernels),
            functions,
        ]
        return "\n".join([*parts, f"const plan_tables plan = {{\n{tables}}};\n"])
