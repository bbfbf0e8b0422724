"""From a pure module to the C of a whole program. No compiler is needed for this."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from anabranch.backends.native import (
    branches,
    ctext,
    groups,
    launching,
    liveness,
    masks,
    ownership,
    routines,
    rules,
    tasks,
)
from anabranch.backends.native.build.link import Unit
from anabranch.backends.native.function_writer import FunctionWriter, Listing
from anabranch.backends.native.lowering import RULES, Lowering
from anabranch.errors import BackendError
from anabranch.ir import ListType, Location, Module, Node, TensorType, Type, ops
from anabranch.ir.rewrite import expand_composites
from anabranch.schedule.stages import hands_off_everything

MAX_RANK = 32
_MAIN_STACK, _CALLED_STACK = 32768, 3072
# In lines of C. A small program is one unit. Control code gets less optimisation the longer it is.
_ONE_UNIT, _KERNEL_UNIT, _OPTIMISED_CONTROL = 350, 500, 1500
_ONE_BASELINE_UNIT, _OPTIMISED_BASELINE_CONTROL = 150, 300
_HEADERS = {
    "wide.h": r"\bv_|V_LANES",
    "search.h": r"v_search_",
    "matmul.h": r"ab_(small_)?matmul|ab_conv_",
    "panels.h": r"ab_panel_matmul",
    "kernels.h": r"ab_(conv|max_pool|attention|random)_|ab_argsort",
    "thread_pool.h": r"ab_task_graph",
}


@dataclass
class Generated:
    control: str  # It defines `ab_entry`, an `ab_program`.
    kernels: dict[str, str]
    constants: list[np.ndarray]  # What `ab_run.constants` must point to.
    sites: list[Node]  # The emit, check and opaque nodes, by the number that the host is given.
    caches: dict[Any, tuple[int, object]]  # As `Lowering.caches`.
    timers: list[tuple[str, str, tuple[Location, ...]]]
    schedule: str

    @property
    def source(self) -> str:
        """The whole program as one file."""
        kernels = (re.sub("^void ", "static void ", text, flags=re.MULTILINE) for text in self.kernels.values())
        return _with_headers("\n\n".join([*kernels, self.control]))

    def units(self, baseline: bool = False) -> list[Unit]:
        """The same in files that can be compiled side by side."""
        lengths = {name: text.count("\n") + 60 * ("_matmul_" in text) for name, text in self.kernels.items()}
        control, total = self.control.count("\n"), sum(lengths.values())
        if control + total < (_ONE_BASELINE_UNIT if baseline else _ONE_UNIT):
            return [Unit(self.source, is_baseline=baseline)]
        parts: list[list[str]] = [[] for _ in range(-(-total // _KERNEL_UNIT))]
        for place, name in enumerate(sorted(lengths, key=lambda name: -lengths[name])):
            parts[place % len(parts)].append(self.kernels[name])
        heads = [re.findall(r"^void .*(?= \{$)", text, flags=re.MULTILINE)[0] + ";" for text in self.kernels.values()]
        optimised = "-Og" if baseline and control >= _OPTIMISED_BASELINE_CONTROL else "-O1"
        level = optimised if control < _OPTIMISED_CONTROL else "-O0"
        main = Unit(_with_headers("\n".join([*heads, "", self.control])), (level,), baseline)
        return [main, *(Unit(_with_headers("\n\n".join(part)), is_baseline=baseline) for part in parts if part)]


def _with_headers(text: str) -> str:
    names = ["elements.h", *(name for name, sign in _HEADERS.items() if re.search(sign, text))]
    return "".join(f'#include "{name}"\n' for name in names) + f"\n{text}\n"


def _type_obstacle(type_: Type) -> str | None:
    while isinstance(type_, ListType):
        type_ = type_.item
    if not isinstance(type_, TensorType):
        return None
    if type_.device != "cpu":
        return f"a tensor on the device {type_.device}"
    if type_.rank > MAX_RANK:
        return f"a tensor of more than {MAX_RANK} dimensions"
    return None if type_.dtype in ctext.NAMES else f"a tensor of dtype {type_.dtype}"


def _obstacles(module: Module) -> Iterator[tuple[Location | None, str | None]]:
    for function in module.functions.values():
        yield from ((None, _type_obstacle(param.type)) for param in function.params)
    for node in module.walk():
        if node.op.name not in RULES or (node.op is ops.call and node.attrs["callee"] == "main"):
            yield node.location, f"the operation {node.op.name}"
        yield from ((node.location, _type_obstacle(result.type)) for result in node.results)


def obstacles(module: Module) -> list[tuple[Location | None, str]]:
    """Everything in a module that native code cannot run."""
    return list(dict.fromkeys((place, what) for place, what in _obstacles(module) if what))


def generate(module: Module, timed: bool = False, defined: Collection[int] = ()) -> Generated:
    """The C of a pure module without gradient marks. With `timed`, it records when each kernel and task ran.

    The caller makes sure that the inputs at the places `defined` are.
    """
    for place, what in obstacles(module):
        raise BackendError(f"native code cannot run {what}" + (f", at {place}" if place else ""))
    if not all(map(rules.products.takes_whole, module.walk())):
        module = expand_composites(module, rules.products.takes_whole)
    module = branches.with_work_apart(groups.without_one_hots(masks.without_place_lists(module)))
    low = Lowering(module, {module.main.params[place] for place in defined})
    listing = Listing(low.types, low.buffers, timed)
    names = {name: routines.function_name(module, name) for name in module.functions}
    listing.definitions += [f"static int {name}(ab_context *, ab_word *, ab_word *);" for name in names.values()]
    for name, c_name in names.items():
        body = low.function(name)
        launching.finish_kernels(body, low)
        liveness.plan_buffers(body, low.buffers, _MAIN_STACK if name == "main" else _CALLED_STACK)
        # A called function may run very often on very little, which the cost model cannot see.
        overlaps = (name == "main" or hands_off_everything()) and tasks.has_choices(body)
        ownership.grant_claims(body)
        if not overlaps:  # Tasks tell buffers apart by their slots.
            ownership.share_slots(body, low.buffers)
        FunctionWriter(listing, tasks.Accesses(body, low.buffers) if overlaps else None).function(c_name, body)
    rows = (ctext.string(ctext.describe(v.type for v in row)) for row in (module.main.params, module.main.results))
    entry = f"const ab_program ab_entry = {{run_main, {', '.join(rows)}, {len(low.caches)}}};"
    schedule = "\n\n".join(listing.schedules) or "no work here is worth overlapping, so the steps run in program order"
    control = "\n\n".join([*listing.definitions, entry])
    return Generated(control, low.routines, low.constants, low.sites, low.caches, listing.timers, schedule)
