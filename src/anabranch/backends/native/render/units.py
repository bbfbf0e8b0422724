"""A whole program as C, in one file or in several that can be compiled side by side."""

from __future__ import annotations

from collections.abc import Sequence

from anabranch.backends.native import loops
from anabranch.backends.native.build.link import Unit
from anabranch.backends.native.render.control import ControlRenderer, Listing
from anabranch.backends.native.render.kernels import Definition, KernelRenderer
from anabranch.backends.native.render.types import describe, string

# In lines of C. A small program is one unit. Control code gets less optimisation the longer it is.
_ONE_UNIT, _KERNEL_UNIT, _OPTIMISED_CONTROL = 350, 500, 1500
_ONE_BASELINE_UNIT, _OPTIMISED_BASELINE_CONTROL = 150, 300
# For each part of the runtime: the headers that declare it, and the file to link, if any.
_PARTS: dict[str, tuple[list[str], str | None]] = {
    "core": (["elements.h"], "lists.c"),
    **{name: ([], f"{name}.c") for name in ("nonzero", "panels")},
    "tasks": (["thread_pool.h"], "thread_pool.c"),
    "inputs": (["inputs.h"], None),
    "vectors": (["wide.h"], None),
    "search": (["search.h"], None),
    "small_matmul": (["matmul.h"], None),
    "panel_matmul": (["panels.h"], None),
    **{name: (["conv.h"], f"{name}.c") for name in ("conv", "pool_gradient")},
    **{f"conv_{name}": (["conv.h"], f"conv_{name}.c") for name in ("depthwise", "indirect", "scatter", "winograd")},
    **{name: (["matmul.h", "kernels.h"], f"{name}.c") for name in ("matmul_narrow", "grouped_attention")},
    **{name: (["linalg.h"], f"{name}.c") for name in ("solvers", "substitution", "orthogonal")},
    **{name: (["matmul.h"], f"{name}.c") for name in ("matmul_f32", "matmul_f64")},
    **{name: (["kernels.h"], f"{name}.c") for name in ("attention", "attention_gradient")},
    **{name: (["kernels.h"], f"{name}.c") for name in ("fft_f32", "fft_f64", "pool", "random", "sampling", "sort")},
}


class Source:
    def __init__(self, program: loops.Program, is_timed: bool = False) -> None:
        """With `is_timed`, the code records when each kernel and task ran."""
        self.kernels = [KernelRenderer(program.target).procedure(procedure) for procedure in program.procedures]
        self.control = listing = Listing(is_timed)
        listing.lines += [f"static int {name}(ab_context *, ab_word *, ab_word *);" for name in program.functions]
        listing.lines.append("")
        for name, body in program.functions.items():
            ControlRenderer(listing).function(name, body)
        types = ", ".join(string(describe(each)) for each in (program.input_types, program.result_types))
        listing.lines.append(f"const ab_program ab_entry = {{{loops.MAIN}, {types}, {len(program.caches)}}};")

    def whole(self, is_baseline: bool = False) -> Unit:
        lines = [line for kernel in self.kernels for line in kernel.lines(is_static=True)]
        return _unit([*lines, *self.control.lines], [self.control, *self.kernels], "-O2", is_baseline)

    def units(self, is_baseline: bool = False) -> list[Unit]:
        """Baseline code is built sooner, and runs a little slower."""
        control, weight = len(self.control.lines), sum(kernel.weight for kernel in self.kernels)
        if control + weight < (_ONE_BASELINE_UNIT if is_baseline else _ONE_UNIT):
            return [self.whole(is_baseline)]
        level = "-Og" if is_baseline and control >= _OPTIMISED_BASELINE_CONTROL else "-O1"
        lines = [*(f"{kernel.head};" for kernel in self.kernels), "", *self.control.lines]
        units = [_unit(lines, [self.control], level if control < _OPTIMISED_CONTROL else "-O0", is_baseline)]
        count, ordered = -(-weight // _KERNEL_UNIT), sorted(self.kernels, key=lambda kernel: -kernel.weight)
        for part in filter(None, (ordered[first::count] for first in range(count))):
            lines = [line for kernel in part for line in kernel.lines(is_static=False)]
            units.append(_unit(lines, part, "-O2", is_baseline))
        return units


def _unit(lines: list[str], parts: Sequence[Listing | Definition], level: str, is_baseline: bool) -> Unit:
    needs = {"core"}.union(*(part.needs for part in parts))
    used = [entry for name, entry in _PARTS.items() if name in needs]
    includes = dict.fromkeys(f'#include "{header}"' for headers, _ in used for header in headers)
    source = "\n".join([*includes, "", *lines, ""])
    return Unit(source, (level,), is_baseline, tuple(file for _, file in used if file))
