"""What ONNX cannot hold: some things stop an export, and some are dropped with a warning."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from anabranch.backends.onnx.interface import fields
from anabranch.backends.onnx.linalg import LACKING
from anabranch.backends.onnx.probes import is_foreseeable
from anabranch.ir import ListType, Location, Module, Node, Type, ops
from anabranch.ir.interface.patterns import MISSING, Choice, Const, Formatted, Pattern, Repeated, Text
from anabranch.ir.interface.signature import Signature
from anabranch.passes.functions import reachable

_NESTED = "a list of lists, and sequences do not nest"


class Blocker(NamedTuple):
    location: Location | None
    reason: str


def blockers(module: Module, signature: Signature) -> list[Blocker]:
    """Everything that stops the export of a pure module, each once."""
    found: list[Blocker] = []
    for name in reachable(module):
        for node in module.functions[name].walk():
            found += (Blocker(node.location, reason) for reason in _node_reasons(node, name, module))
    for param in module.main.params:
        if reason := _type_reason(param.type):
            found.append(Blocker(None, f"the input {param.name!r} is {reason}"))
    named = [("the result", signature.result), *((f"the argument {p.name!r}", p.pattern) for p in signature.parameters)]
    named += [(f"the change to {update.parameter!r}", update.pattern) for update in signature.updates]
    for what, pattern in named:
        found += (Blocker(None, f"{what} holds {reason}") for reason in _pattern_reasons(pattern, False))
    for parameter in signature.parameters:
        if any(isinstance(part, Choice) and len(part.options) > 1 for part in _parts(parameter.pattern)):
            found.append(Blocker(None, f"the argument {parameter.name!r} has several forms"))
    return list(dict.fromkeys(found))


def _type_reason(type_: Type) -> str | None:
    return _NESTED if isinstance(type_, ListType) and isinstance(type_.item, ListType) else None


def _node_reasons(node: Node, function: str, module: Module) -> Iterator[str]:
    if node.op is ops.opaque:
        yield f"{node.attrs['name']} calls into PyTorch or Python"
    elif node.op is ops.sample:
        yield f"ONNX has no operator for draws from the {node.attrs['kind']} distribution"
    elif node.op in LACKING:
        yield f"ONNX has no operator for {LACKING[node.op]}"
    elif node.op is ops.probe and not is_foreseeable(node.regions[0]):
        yield "an `except` or `finally` handles the failure of an operation, and an ONNX run cannot go on after one"
    elif node.op is ops.call and function in reachable(module, node.attrs["callee"]):
        yield f"the call of {node.attrs['callee']} is recursive"
    # A value is reported where it is made, not wherever it passes.
    elif not node.regions and not any(_type_reason(operand.type) for operand in node.operands):
        yield from (f"this value is {reason}" for result in node.results if (reason := _type_reason(result.type)))


def _parts(pattern: Pattern) -> Iterator[Pattern]:
    yield pattern
    for _, field in fields(pattern):
        yield from _parts(field)


def _pattern_reasons(pattern: Pattern, in_list: bool) -> Iterator[str]:
    if isinstance(pattern, (Text, Formatted)):
        yield "a string that is made at run time"
    elif in_list and isinstance(pattern, Repeated):
        yield _NESTED
    elif in_list and isinstance(pattern, Choice) and len(pattern.options) > 1:
        yield "a list whose items differ in type"
    elif isinstance(pattern, Const) and hasattr(pattern.value, "__array__") and not isinstance(pattern.value, float):
        yield f"a constant of type {type(pattern.value).__name__}"
    else:
        for _, field in fields(pattern):
            yield from _pattern_reasons(field, in_list or isinstance(pattern, Repeated))


def losses(module: Module, signature: Signature) -> Iterator[str]:
    """A warning for each kind of thing that the model leaves out."""
    if places := dict.fromkeys(str(node.location) for node in module.walk() if node.op is ops.emit):
        yield f"ONNX has no printing, logging or warnings; dropped those at {', '.join(places)}"
    constants = (part.value for part in _parts(signature.result) if isinstance(part, Const) and not fields(part))
    empty: tuple[object, ...] = (None, MISSING, (), [], {})
    if others := dict.fromkeys(repr(c) for c in constants if not isinstance(c, (int, float)) and c not in empty):
        yield f"the outputs of an ONNX model are tensors and numbers; dropped {', '.join(others)} from the result"
