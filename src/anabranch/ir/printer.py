"""The text form of a module, which `parser` reads back. docs/file-format.md has the grammar."""

from __future__ import annotations

import dataclasses
import json
import linecache
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from anabranch.ir import constants, sizes
from anabranch.ir.dtypes import DType
from anabranch.ir.graph import Location, Module, Node, Region, Value
from anabranch.ir.interface.patterns import (
    BASES,
    Choice,
    ClassRef,
    Const,
    Formatted,
    Leaf,
    Object,
    Pattern,
    Repeated,
    Text,
)
from anabranch.ir.types import ListType, ScalarType, TensorType

PLAIN_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.]*")
_INLINE_DTYPES = {dtype.value for dtype in DType if not dtype.is_complex}  # Not uint16, which holds bfloat16.
INLINE_ELEMENTS = 8
SOURCE_WIDTH = 100


def quote(text: str) -> str:
    return json.dumps(text)


def _name(text: str) -> str:
    return text if PLAIN_NAME.fullmatch(text) else quote(text)


class Printer:
    """Prints one module. What has no text, such as a weight, is `$n`: a position in `objects`.

    With `exact`, each change of location is a directive that parses back. Without, it is a comment for people,
    which `source` makes from the location.
    """

    def __init__(self, *, exact: bool = False, source: Callable[[Location], str] | None = None) -> None:
        self.exact, self.source = exact, source or source_line
        self.objects: list[Any] = []
        self.shown: dict[Node, str] = {}
        self.names: dict[Value, str] = {}
        self.symbols: dict[sizes.Atom, str] = {}
        self.lines: list[str] = []
        self._references: dict[int, int] = {}
        self._places: dict[Location, int] = {}
        self._taken: set[str] = set()
        self._location: Location | None = None

    def dim(self, dim: Any) -> str:
        return "?" if dim is None else sizes.show(dim, self._symbol)

    def _symbol(self, atom: sizes.Atom) -> str:
        """The letter gives the lower bound: s for 0, p for 1 or more, and i for none."""
        letter = "p" if atom.low >= 1 else "s" if atom.low >= 0 else "i"
        return self.symbols.setdefault(atom, f"{letter}{len(self.symbols)}")

    def type(self, type_: Any) -> str:
        if isinstance(type_, TensorType):
            device = "" if type_.device == "cpu" else f"@{quote(type_.device)}"
            return f"{type_.dtype}[{', '.join(map(self.dim, type_.shape))}]{device}"
        if isinstance(type_, ListType):
            return f"list<{self.type(type_.item)}>"
        return type_.kind.__name__ + ("" if type_.value is None else f"({self.dim(type_.value)})")

    def reference(self, value: Any) -> str:
        if id(value) not in self._references:
            self._references[id(value)] = len(self.objects)
            self.objects.append(value)
        return f"${self._references[id(value)]}"

    def attribute(self, value: Any) -> str:
        if isinstance(value, (TensorType, ScalarType, ListType)):
            return self.type(value)
        if isinstance(value, Pattern):
            return f"<{self.pattern(value)}>"
        if isinstance(value, DType):
            return f"dtype({value})"
        if type(value) is tuple:
            return f"({self._join(self.attribute, value)})"
        if isinstance(value, np.ndarray) and value.size <= INLINE_ELEMENTS and value.dtype.name in _INLINE_DTYPES:
            numbers = value.ravel().tolist()
            if not any(map(math.isnan, numbers)):  # Text would lose a NaN's bits.
                return f"array({value.dtype}, {self.attribute(value.shape)}, {self.attribute(tuple(numbers))})"
        return self.literal(value)

    def literal(self, value: Any) -> str:
        if type(value) is str:
            return quote(value)
        if value is None or type(value) in (bool, float) or (type(value) is int and value.bit_length() <= 256):
            return repr(value)
        if type(value) is tuple:
            return f"({self._join(self.literal, value)})"
        if (spelled := constants.spell(value)) is not None:
            return f"{spelled[0]}({self._join(self.literal, spelled[1])})"
        return self.reference(value)

    def pattern(self, pattern: Pattern) -> str:
        match pattern:
            case Object(identity=identity) | Repeated(identity=identity) if identity:
                return f"shared({identity}, {self.pattern(dataclasses.replace(pattern, identity=0))})"
            case Leaf(index):
                return f"_{index}"
            case Const(value):
                return self.literal(value)
            case Repeated(item):
                return f"each({self.pattern(item)})"
            case Choice(tag, options):
                return f"choice({self._join(self.pattern, (Leaf(tag), *options))})"
            case Text(parts):
                return f"text({self._join(self.pattern, parts)})"
            case Formatted(value, conversion, spec):
                options_text = f", {quote(conversion)}, {quote(spec)}" if conversion or spec else ""
                return f"format({self.pattern(value)}{options_text})"
        assert isinstance(pattern, Object)
        named = [f"{quote(name)}: {self.pattern(value)}" for name, value in pattern.attributes]
        return f"{self._class(pattern.cls)}{{{', '.join([*map(self.pattern, pattern.items), *named])}}}"

    def _class(self, ref: ClassRef) -> str:
        if ref.name == ref.base and not ref.fields and (ref.base in BASES or constants.is_error(ref.base)):
            return ref.name
        details = (ref.name, ref.base, ref.fields, *constants.origin(ref.real))
        return f"class({self._join(self.literal, details)})"

    @staticmethod
    def _join(show: Callable[[Any], str], items: Iterable[Any]) -> str:
        return ", ".join(map(show, items))

    def _define(self, value: Value) -> str:
        name = f"%{_name(value.name)}" if value.name else f"%{len(self.names)}"
        if name in self._taken:
            name = f"%{len(self.names)}"
        self._taken.add(name)
        self.names[value] = name
        return f"{name}: {self.type(value.type)}"

    def _use(self, value: Value) -> str:
        return self.names.get(value, "%?")

    def _place(self, location: Location, indent: str) -> int:
        """The number of a location, which is declared, after its callers, where it is first needed."""
        if location not in self._places:
            caller = "" if location.caller is None else f" from {self._place(location.caller, indent)}"
            number = self._places[location] = len(self._places)
            where = f"{quote(location.file)} {location.line} {quote(location.function)}"
            self.lines.append(f"{indent}place {number} {where}{caller}")
        return self._places[location]

    def _move_to(self, location: Location | None, indent: str) -> None:
        last, self._location = self._location, location
        if self.exact:
            if location != last:
                self.lines.append(f"{indent}at {location and self._place(location, indent)}")
        elif location and str(location) != str(last):
            comment = f"{location}  {self.source(location)[:SOURCE_WIDTH]}".rstrip()
            self.lines.append(f"{indent}# {''.join(c if c.isprintable() else '?' for c in comment)}")

    def _node(self, node: Node, indent: str) -> None:
        self._move_to(node.location, indent)
        arguments = [*map(self._use, node.operands), *(f"{k}={self.attribute(v)}" for k, v in node.attrs.items())]
        results = f"{self._join(self._define, node.results)} = " if node.results else ""
        self.shown[node] = text = f"{results}{node.op.name}{'!' * node.fallible}({', '.join(arguments)})"
        opening = indent + text
        for region in node.regions:
            self._region(f"{opening} ", region, indent)
            opening = f"{indent}}} else"
        self.lines.append(f"{indent}}}" if node.regions else opening)

    def _region(self, head: str, region: Region, indent: str) -> None:
        params = f"({self._join(self._define, region.params)}) " if region.params else ""
        self.lines.append(f"{head}{params}{{")
        for node in region.nodes:
            self._node(node, indent + "  ")
        self.lines.append(f"{indent}  yield {self._join(self._use, region.results)}".rstrip())

    def module(self, module: Module) -> str:
        for name, function in module.functions.items():
            self._region(f"function {_name(name)}{'' if function.params else ' '}", function, "")
            self.lines.append("}")
        return "\n".join(self.lines)


def source_line(location: Location) -> str:
    return linecache.getline(location.file, location.line).strip()


Reasons = list[tuple[Location | None, str]]


def list_reasons(
    reasons: Iterable[tuple[Location | None, str]], source: Callable[[Location], str] = source_line
) -> str:
    """The lines of an error that has several causes, each with its line of source."""
    lines = []
    for location, reason in reasons:
        lines.append(f"\n  {location}: {reason}" if location else f"\n  {reason}")
        if location and (text := source(location)):
            lines.append(f"\n      {text}")
    return "".join(lines)


def show_module(module: Module) -> str:
    return Printer().module(module)
