"""Control flow. `anabranch.ir.structure` builds the nodes that own regions."""

from __future__ import annotations

from anabranch.ir.op import Checks, primitive
from anabranch.ir.types import Type

# What `probe` tells apart. Its result is a position here plus one: the first class that the error is an instance of.
PROBED_ERRORS = (IndexError, ZeroDivisionError, OverflowError, ValueError, TypeError, RuntimeError, Exception)


@primitive(many=True)
def if_(c: Checks, condition: Type) -> list[Type]:
    """Run the first region if the bool holds, else the second. They have no parameters, and give the results."""
    raise TypeError("build an `if` with `structure.branch`")


@primitive(many=True)
def loop(c: Checks, condition: Type, *initial: Type) -> list[Type]:
    """While the bool holds, run the region on the carried values. It gives the next bool, then the next values."""
    raise TypeError("build a `loop` with `structure.repeat`")


@primitive(many=True)
def probe(c: Checks) -> list[Type]:
    """Run a region that has no effect and no result. Gives 0, or the code of its failure: see `PROBED_ERRORS`."""
    raise TypeError("build a `probe` with `structure.attempt`")


@primitive(effect=True, many=True)
def call(c: Checks, *operands: Type, callee: str, results: tuple[Type, ...]) -> list[Type]:
    """Call a function of the module, which gives the loose `results`. Too deep a nesting is a RecursionError."""
    c.require(None, "")
    return list(results)
