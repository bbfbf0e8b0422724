"""What an exported program prints and raises, as C that writes the text."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence

from anabranch.backends.native.render.types import string
from anabranch.ir import DType, Node, ScalarType, TensorType, Type, ops
from anabranch.ir.interface import patterns as pat

_STATUSES = {
    RecursionError: "RECURSION",
    IndexError: "INDEX",
    ZeroDivisionError: "ZERO_DIVISION",
    OverflowError: "OVERFLOW",
    ValueError: "VALUE",
    TypeError: "TYPE",
    RuntimeError: "RUNTIME",
}
_SPEC = re.compile(
    r"(?:(?P<fill>[^\0])?(?P<align>[<>=^]))?(?P<sign>[-+ ])?(?P<z>z)?(?P<alternate>#)?(?P<zero>0)?(?P<width>\d{1,6})?"
    r"(?P<separator>[,_])?(?:\.(?P<precision>\d{1,3}))?(?P<type>[bdoxXeEfFgG%])?",
    re.ASCII,
)


def number_format(kind: type, spec: str) -> str | None:
    """The `number_format` of interface.h for a format specification, or None if formats.c does not follow it."""
    found = _SPEC.fullmatch(spec)
    if found is None or (kind is float and found["alternate"] and not found["type"]):
        return None
    try:
        format(kind(), spec).encode()
    except ValueError:
        return None
    fill, align = found["fill"] or found["zero"] or " ", found["align"] or ("=" if found["zero"] else ">")
    letters = (f"'{letter}'" if letter else 0 for letter in (align, found["sign"], found["separator"], found["type"]))
    numbers = found["width"] or 0, found["precision"] or -1, bool(found["alternate"]), bool(found["z"])
    return f"&(number_format){{{', '.join(map(str, [string(fill), *letters, *map(int, numbers)]))}}}"


class Site:
    """The statements for one `emit` or `check`.

    They write what Python would, except that tensors are nested lists, and except for what `beyond_c` names.
    """

    def __init__(self, node: Node) -> None:
        self.location, self.shows_tensor, self.file = node.location, False, "failure"
        self.beyond_c: list[str] = []
        if node.op is ops.check:
            self.types: Sequence[Type] = [operand.type for operand in node.operands[1:]]
            self.lines = self.failure(node.attrs["error"])
        else:
            self.types = [operand.type for operand in node.operands]
            self.file = "stdout" if node.attrs["channel"] == "stdout" else "stderr"
            self.lines = [*self.output(node.attrs["channel"], node.attrs["message"]), "return MODEL_OK;"]

    def output(self, channel: str, message: pat.Pattern) -> list[str]:
        if channel == "warn":
            warning, file, line = _items(message)
            place = pat.Text((pat.Formatted(file), pat.Const(":"), pat.Formatted(line), pat.Const(": ")))
            return self.show(place) + self.exception(warning) + self.text("\n")
        if channel == "log":  # As Python logs when nothing is configured.
            _, level, text, *_ = _items(message)
            quiet = isinstance(level, pat.Const) and level.value < logging.WARNING
            return [] if quiet else self.show(text) + self.text("\n")
        return self.show(message)

    def failure(self, error: pat.Pattern) -> list[str]:
        if isinstance(error, pat.Choice):
            return self.choice(error, [self.failure(option) for option in error.options]) + ["break;"]
        cls = _class_of(error)
        status = next((name for kind, name in _STATUSES.items() if issubclass(cls.base_class, kind)), "OTHER")
        return [*self.exception(error), f"return MODEL_{'INPUT' if cls.name == 'InputError' else status}_ERROR;"]

    def exception(self, error: pat.Pattern) -> list[str]:
        if isinstance(error, pat.Choice):
            return self.choice(error, [self.exception(option) for option in error.options])
        items, name = _items(error), _class_of(error).name
        shown = self.show(items[0]) if len(items) == 1 else self.show(pat.sequence(tuple, items)) if items else []
        return self.text(f"{name}: " if items else name) + shown

    def choice(self, pattern: pat.Choice, options: list[list[str]]) -> list[str]:
        tag = f"model_tag(types, row, {pattern.tag})"
        return [f"if ({tag} == {number}) {{ {' '.join(lines)} }}" for number, lines in enumerate(options)]

    def text(self, text: str) -> list[str]:
        text = text.encode(errors="backslashreplace").decode()
        return [f"fwrite({string(text)}, 1, {len(text.encode())}, {self.file});"] if text else []

    def show(self, pattern: pat.Pattern, conversion: str = "s", spec: str = "") -> list[str]:
        if not pat.leaves(pattern):
            return self.text(pat.build(pat.Formatted(pattern, conversion, spec), ()))
        if isinstance(pattern, pat.Choice):
            return self.choice(pattern, [self.show(option, conversion, spec) for option in pattern.options])
        if isinstance(pattern, pat.Leaf):
            return [f"model_put({self.file}, types, row, {pattern.index}, {self.format(pattern, conversion, spec)});"]
        self.require(not spec, f"a text in the format {spec!r}")
        match pattern:
            case pat.Formatted(value, inner, inner_spec):
                self.require(conversion in ("", "s"), "the repr of a string that is made at run time")
                return self.show(value, inner, inner_spec)
            case pat.Text(parts):
                self.require(conversion in ("", "s"), "the repr of a string that is made at run time")
                return [line for part in parts for line in self.show(part)]
            case pat.Repeated(pat.Leaf() as item):
                return self.show(item)
            case pat.Object(cls, items) if issubclass(cls.base_class, dict):
                self.require(cls.name == "dict", f"an instance of {cls.name}")
                pairs = zip(items[::2], items[1::2], strict=True)
                return self.joined(
                    "{", [self.show(k, "r") + self.text(": ") + self.show(v, "r") for k, v in pairs], "}"
                )
            case pat.Object(cls, items) if cls.base_class is tuple and len(cls.fields) == len(items) > 0:
                fields = zip(cls.fields, items, strict=True)
                return self.joined(f"{cls.name}(", [self.text(f"{k}=") + self.show(v, "r") for k, v in fields], ")")
            case pat.Object(cls, items) if cls.name in ("list", "tuple", "Size"):
                ends = {"list": "[]", "tuple": ("(", ",)" if len(items) == 1 else ")"), "Size": ("torch.Size([", "])")}
                return self.joined(ends[cls.name][0], [self.show(item, "r") for item in items], ends[cls.name][1])
        name = pattern.cls.name if isinstance(pattern, pat.Object) else "zip"
        self.require(False, f"an instance of {name}" if isinstance(pattern, pat.Object) else "a list of containers")
        return self.joined(f"{name}(", [self.show(pat.Leaf(place)) for place in pat.leaves(pattern)], ")")

    def require(self, is_possible: bool, what: str) -> None:
        if not is_possible:
            self.beyond_c.append(what)

    def joined(self, start: str, parts: list[list[str]], end: str) -> list[str]:
        lines = [line for place, part in enumerate(parts) for line in self.text(", " * bool(place)) + part]
        return self.text(start) + lines + self.text(end)

    def format(self, leaf: pat.Leaf, conversion: str, spec: str) -> str:
        """The last argument of `model_put`. A tensor of rank 0 formats as its number, but prints as a tensor."""
        type_ = self.types[leaf.index]
        if isinstance(type_, TensorType) and not type_.rank and not conversion:
            type_ = ScalarType(float if type_.dtype.is_float else bool if type_.dtype is DType.bool else int)
        if isinstance(type_, ScalarType) and (spec or type_.kind is float):
            found = number_format(type_.kind, spec) if not (spec and conversion) else None
            self.require(found is not None, f"a number in the format {spec!r}")
            return found or "NULL"
        while not isinstance(type_, (TensorType, ScalarType)):
            type_ = type_.item
        self.shows_tensor |= isinstance(type_, TensorType)
        self.require(not spec, f"a tensor or a list in the format {spec!r}")
        return "NULL"


def _items(pattern: pat.Pattern) -> Sequence[pat.Pattern]:
    """The items of a tuple, or the arguments of an exception."""
    if isinstance(pattern, pat.Const):
        return [pat.Const(item) for item in getattr(pattern.value, "args", pattern.value)]
    return pattern.items if isinstance(pattern, pat.Object) else ()


def _class_of(error: pat.Pattern) -> pat.ClassRef:
    if isinstance(error, pat.Object):
        return error.cls
    return pat.ClassRef.of(type(error.value) if isinstance(error, pat.Const) else Exception)


def visitor(sites: Sequence[Site]) -> str:
    """The definition of `model_visit_site`."""
    lines = ["model_status model_visit_site(int site, FILE *failure, const char *types, const ab_word *row) {"]
    lines.append("    switch (site) {")
    for number, site in enumerate(sites):
        lines += [f"    case {number}:", *(f"        {line}" for line in site.lines)]
    return "\n".join([*lines, "    }", "    return MODEL_OTHER_ERROR;", "}", ""])
