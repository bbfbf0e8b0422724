"""The text form of a module."""

from __future__ import annotations

from typing import Any

import numpy as np

from anabranch.ir import sizes
from anabranch.ir.graph import Module, Region, Value
from anabranch.ir.types import ListType, ScalarType, TensorType


class Printer:
    def __init__(self) -> None:
        self.names: dict[Value, str] = {}
        self.symbols: dict[sizes.Atom, str] = {}
        self.lines: list[str] = []

    def dim(self, dim: Any) -> str:
        return "?" if dim is None else sizes.show(dim, lambda a: self.symbols.setdefault(a, f"s{len(self.symbols)}"))

    def attribute(self, value: Any) -> str:
        if isinstance(value, TensorType):
            return f"{value.dtype}[{', '.join(map(self.dim, value.shape))}]"
        if isinstance(value, ScalarType):
            return value.kind.__name__ + ("" if value.value is None else f"({self.dim(value.value)})")
        if isinstance(value, ListType):
            return f"list[{self.attribute(value.item)}]"
        if isinstance(value, tuple):
            return f"({', '.join(map(self.attribute, value))})"
        return f"array{value.shape}" if isinstance(value, np.ndarray) else repr(value)

    def define(self, values: list[Value]) -> str:
        return ", ".join(f"{self.names.setdefault(v, f'%{len(self.names)}')}: {self.attribute(v.type)}" for v in values)

    def use(self, values: list[Value]) -> list[str]:
        return [self.names.get(value, "%?") for value in values]

    def region(self, head: str, region: Region, indent: str) -> None:
        self.lines.append(f"{indent}{head}({self.define(region.params)}) {{")
        for node in region.nodes:
            attrs = [f"{name}={self.attribute(value)}" for name, value in node.attrs.items()]
            results = f"{self.define(node.results)} = " if node.results else ""
            place = f"  # {node.location}" if node.location else ""
            self.lines.append(f"{indent}  {results}{node.op.name}({', '.join(self.use(node.operands) + attrs)}){place}")
            for inner in node.regions:
                self.region("", inner, indent + "  ")
        self.lines += [f"{indent}  yield {', '.join(self.use(region.results))}", f"{indent}}}"]


def show_module(module: Module) -> str:
    printer = Printer()
    for name, function in module.functions.items():
        printer.region(f"function {name}", function, "")
    return "\n".join(printer.lines)
