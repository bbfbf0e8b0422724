"""How an operation is declared: a name, traits, and a rule from operand types to result types."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from anabranch.ir.builder import current
from anabranch.ir.graph import Node, Value
from anabranch.ir.types import ScalarType, Type

OPS: dict[str, Op] = {}


class CertainFailure(Exception):
    """The types prove that the operation raises `kind` whenever it runs."""

    def __init__(self, kind: type[Exception], message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Checks:
    """Collects what a type rule demands of a run."""

    fallible = False

    def require(self, known: bool | None, message: str, kind: type[Exception] = RuntimeError) -> None:
        """Every back end raises `kind` unless this holds. None means that only a run can tell."""
        if known is None:
            self.fallible = True
        elif not known:
            raise CertainFailure(kind, message)


def expect(condition: object, message: str, *parts: object) -> None:
    """Reject an ill-formed node: a fault of the code that made it, not of the user's program.

    The parts fill the message's braces. Showing a type costs more than most rules, so it waits for a failure.
    """
    if not condition:
        raise TypeError(message.format(*parts) if parts else message)


@dataclass(eq=False, repr=False)
class Op:
    """Call it to emit a node: `ops.permute(x, dims=(1, 0))`. Python numbers among the operands become constants.

    Operands are positional, and attributes are keywords that are always given in full.
    """

    name: str
    rule: Callable[..., Any]
    elementwise: bool = False
    view: bool = False  # Before purification, the result shares the storage of the first operand.
    effect: bool | Callable[[Node], bool] = False  # Stays, and keeps its order among effects and failures.
    many: bool = False  # Gives a list of results, of any length.
    decomposition: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        assert self.name not in OPS, self.name
        OPS[self.name] = self
        self.__doc__ = self.rule.__doc__

    def has_effect(self, node: Node) -> bool:
        return self.effect(node) if callable(self.effect) else self.effect

    def infer(self, types: Sequence[Type], attrs: dict[str, Any]) -> tuple[Sequence[Type], bool]:
        """The result types, and whether a check is left to run time."""
        checks = Checks()
        found = self.rule(checks, *types, **attrs)
        return found if self.many else [found], checks.fallible

    def emit(self, operands: Sequence[Any], attrs: dict[str, Any]) -> Node:
        values = [as_value(operand) for operand in operands]
        types, fallible = self.infer([value.type for value in values], attrs)
        return current().append(self, values, attrs, types, fallible=fallible)

    def __call__(self, *operands: Any, **attrs: Any) -> Any:
        results = self.emit(operands, attrs).results
        return list(results) if self.many else results[0]

    def decomposes(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Make this a composite: `function` takes its operands and attributes, and emits simpler operations."""
        self.decomposition = function
        return function

    def __repr__(self) -> str:
        return self.name


def primitive(**traits: Any) -> Callable[[Callable[..., Any]], Op]:
    """Declare an operation by its type rule, which takes a `Checks`, the operand types and the attributes."""
    return lambda rule: Op(rule.__name__.rstrip("_"), rule, **traits)


@primitive()
def const(c: Checks, *, value: bool | int | float) -> Type:
    """A Python number."""
    expect(type(value) in (bool, int, float), f"{value!r} is not a Python number")
    c.require(type(value) is not int or -(2**63) <= value < 2**63, f"{value} does not fit in 64 bits", OverflowError)
    return ScalarType(type(value), value if type(value) is int else None)


def as_value(operand: Any) -> Value:
    if isinstance(operand, Value):
        return operand
    builder, key = current(), repr(operand)
    known = builder.recall(key)
    return builder.remember(key, const(value=operand)) if known is None else known
