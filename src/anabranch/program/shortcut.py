"""The commonest call as a few lines of generated Python, since a small program runs faster than its arguments match.

The source has only numbers and names that this module makes up. Everything from the program is in its namespace.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anabranch.ir import DType, ScalarType, TensorType, Type
from anabranch.ir.interface import patterns
from anabranch.ir.interface.patterns import Choice, Const, Leaf, Object, Pattern
from anabranch.ir.interface.signature import Signature

Call = Callable[[Sequence[Any]], Any]
_MOST_DEPTH = 8


class _Source:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.namespace: dict[str, Any] = {}

    def name(self, value: Any) -> str:
        name = f"k{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def tests(self, x: str, type_: Type) -> list[str]:
        """Conditions under which `x` certainly matches. The first is about its class."""
        if isinstance(type_, ScalarType) and type(type_.value) is not int:
            return [f"type({x}) is {self.name(type_.kind)}"]
        if not isinstance(type_, TensorType) or type_.device != "cpu" or type_.dtype is DType.bfloat16:
            return ["False"]
        if torch := self.torch:
            cls, dtype = torch.Tensor, getattr(torch, type_.dtype.value)
            dense = [f"{x}.is_cpu", f"{x}.layout is {self.name(torch.strided)}", f"not {x}.is_nested"]
        else:
            cls, dtype, dense = np.ndarray, type_.dtype.numpy, []
        kind = [f"type({x}) is {self.name(cls)}", f"{x}.dtype is {self.name(dtype)}", f"{x}.ndim == {type_.rank}"]
        return kind + dense + [f"{x}.shape[{axis}] == {n}" for axis, n in enumerate(type_.shape) if type(n) is int]

    def result(self, pattern: Pattern, depth: int = 0) -> str:
        shares = patterns.shares_objects(pattern)
        match pattern:
            case Leaf(index):
                return f"r[{index:d}]"
            case Const(value):
                return self.name(value)
            case Object(cls, items, ()) if cls.name == cls.base == "tuple" and depth < _MOST_DEPTH and not shares:
                return f"({''.join(self.result(item, depth + 1) + ', ' for item in items)})"
            case Choice(tag, (first, second)) if depth < _MOST_DEPTH:
                return f"({self.result(second, depth + 1)} if r[{tag:d}] else {self.result(first, depth + 1)})"
        return f"{self.name(patterns.build)}({self.name(pattern)}, r)"


def shortcut(
    signature: Signature, types: Sequence[Type], torch: Any, attempt: Call | None, run: Call, otherwise: Call
) -> Call:
    """A function of one value for each parameter, for a program with no state, no update and no sizes to compare.

    It runs the program on plain tensors, or without `torch` on plain arrays, and leaves other calls to `otherwise`.
    `attempt` comes before `run`, and needs only the classes to be right.
    """
    source = _Source(torch)
    tests: list[list[str]] = []
    row: dict[int, str] = {}
    for place, parameter in enumerate(signature.parameters):
        match parameter.pattern:
            case Leaf(index) if index not in row:
                row[index] = f"a{place}"
                tests.append(source.tests(f"a{place}", types[index]))
            case Const(value):
                tests.append([f"a{place} is {source.name(value)}"])
            case _:
                return otherwise
    text = f"""def call(values):
        {"".join(f"a{place}, " for place in range(len(signature.parameters)))} = values
        if {" and ".join(each[0] for each in tests)}:
            row = ({"".join(row[index] + ", " for index in range(len(row)))})
            r = {f"{source.name(attempt)}(row)" if attempt else None}
            if r is None and {" and ".join(["True", *(test for each in tests for test in each[1:])])}:
                r = {source.name(run)}(list(row))
            if r is not None:
                return {source.result(signature.result)}
        return {source.name(otherwise)}(values)"""
    exec(text, source.namespace)
    return source.namespace["call"]
