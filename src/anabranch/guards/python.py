"""The checker in Python: one generated function, with a line for each guard. It defines what guards mean."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

from anabranch.guards.model import Checker, Guard, Guards, Path, Predicate, Step, count_uses
from anabranch.ir.interface import matching
from anabranch.ir.interface.patterns import MISSING

_STEPS = {
    Step.ENTRY: "get({x}, {key}, MISSING)",
    Step.NAMESPACE: "{x}.__dict__",
    Step.ATTRIBUTE: "{x}.{key}",
    Step.CELL: "contents({x})",
    Step.ITEM: "{x}[{key}]",
    Step.TYPE: "type({x})",
    Step.APPLY: "{key}({x})",
    Step.CALL: "{x}()",
}
_FAILURES = {
    Predicate.IS: "{x} is not {expected}",
    Predicate.IS_NOT: "{x} is {expected}",
    Predicate.EQUALS: "{x} != {expected}",
    Predicate.SAME: "not same({x}, {expected})",
    Predicate.IN: "{x} not in {expected}",
    Predicate.EMPTY: "{x}",
    Predicate.DEVICE: "{x}.device != {expected}",
    Predicate.DTYPE: "{x}.dtype is not {expected}",
    Predicate.SHAPE: "{x}.shape != {expected}",
}


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


class _Writer:
    """The user's values never become text: the function finds them among its globals."""

    def __init__(self, guards: Guards, checked: list[Guard]) -> None:
        self.uses = count_uses(checked, guards.result)
        self.variables = {guards.args: "args", guards.kwargs: "kwargs"}
        self.lines = ["def check(args, kwargs):"]
        self.globals: dict[str, Any] = {
            "MISSING": MISSING,
            "get": dict.get,
            "same": matching.same,
            "contents": _contents,
        }

    def name(self, value: Any) -> str:
        self.globals[name := f"k{id(value):x}"] = value
        return name

    def value(self, path: Path) -> str:
        if path.step is Step.CONSTANT:
            return self.name(path.key)
        if path in self.variables:
            return self.variables[path]
        bases = [self.value(base) for base in path.bases]
        if path.step is Step.TUPLE:
            text = f"({''.join(base + ', ' for base in bases)})"
        else:
            text = _STEPS[path.step].format(
                x=bases[0], key=path.key if path.step is Step.ATTRIBUTE else self.name(path.key)
            )
        if self.uses[path] == 1:
            return text
        self.variables[path] = f"v{len(self.variables)}"
        self.lines.append(f"{self.variables[path]} = {text}")
        return self.variables[path]

    def failure(self, guard: Guard) -> str:
        x, wanted = self.value(guard.path), guard.expected.key
        if guard.predicate is Predicate.DEVICE and wanted.type == "cpu":
            return f"not {x}.is_cpu"
        if guard.predicate is Predicate.SHAPE and None in wanted:
            fixed = (f"{x}.shape[{axis}] != {size:d}" for axis, size in enumerate(wanted) if size is not None)
            return " or ".join([f"{x}.ndim != {len(wanted)}", *fixed])
        return _FAILURES[guard.predicate].format(x=x, expected=self.value(guard.expected))


def checker(guards: Guards) -> Checker:
    checked = guards.all()
    writer = _Writer(guards, checked)
    for guard in checked:
        failure = writer.failure(guard)
        writer.lines.append(f"if {failure}: return {writer.name(guard)}")
    result = writer.value(guards.result)
    exec(compile("\n    ".join([*writer.lines, f"return {result}"]), "<guards>", "exec"), writer.globals)
    return writer.globals.pop("check")


def surveyor(guards: Guards) -> Callable[[Any, Any], list[Any]]:
    """For a look during a run, when some guards no longer hold and some paths lead nowhere.

    The function gives each guard that fails with the value that it finds, and then the graph's inputs.
    """
    checked = [guard for guard in guards.all() if not guard.at_entry]
    writer = _Writer(guards, checked)
    for guard in checked:
        failure, value = writer.failure(guard), writer.value(guard.path)
        writer.lines.append(f"if {failure}: found.append(({writer.name(guard)}, {value}))")
    for path in guards.result.bases[0].bases:
        value = writer.value(path)
        writer.lines.append(f"found.append({value})")
    head, *steps = writer.lines
    lines = [line for step in steps for line in ("try:", f"    {step}", "except Exception:", "    found.append(None)")]
    exec(compile("\n    ".join([head, "found = []", *lines, "return found"]), "<guards>", "exec"), writer.globals)
    return writer.globals.pop("check")
