"""Operations that reach outside the graph. Their patterns turn the operands into Python values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from anabranch.ir.graph import Location
from anabranch.ir.interface.patterns import Pattern
from anabranch.ir.op import Checks, expect, primitive
from anabranch.ir.types import BOOL, Type


@primitive(effect=True, many=True)
def emit(c: Checks, *operands: Type, channel: str, message: Pattern) -> list[Type]:
    """Send a message to a channel.

    For "stdout" and "stderr" the message is the text. For "warn" it is (a warning, file, line), and for "log"
    and "bar" the arguments of `backends.host.log` and of `backends.bars.carry_out`.
    """
    expect(channel in ("stdout", "stderr", "warn", "log", "bar"), "no channel {!r}", channel)
    return []


@primitive(many=True)
def check(c: Checks, condition: Type, *operands: Type, error: Pattern) -> list[Type]:
    """Raise `error`, made from the other operands, unless the condition holds. A `raise` is a check of False."""
    expect(condition == BOOL, "a condition is a bool")
    c.require(None, "")
    return []


@primitive(effect=True, many=True)
def store(c: Checks, value: Type, *, result: int) -> list[Type]:
    """Commit `value` early as that result of "main", for when the run fails or calls Python before it ends."""
    return []


@dataclass(frozen=True)
class Loans:
    """What an opaque function with a field `loans` is told. Places count through its operands, then its results."""

    written: dict[int, Location | None]  # With the line of a later write.
    needed: frozenset[int]  # Those that the graph, or its caller, may read after the call.


@primitive(effect=lambda node: node.attrs["effect"], many=True)
def opaque(
    c: Checks, *operands: Type, name: str, function: Callable[..., Any], results: tuple[Type, ...], effect: bool
) -> list[Type]:
    """Call `function(*operands)` on PyTorch tensors, numbers and lists. It returns a sequence of the loose `results`.

    It writes to no operand, and no result shares memory with one. With `effect`, stores are committed first.
    """
    c.require(None, "")
    return list(results)
