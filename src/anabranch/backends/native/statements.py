"""What the C of a kernel is made of: scopes, arguments, and named values."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from anabranch.backends.native import ctext, poly
from anabranch.backends.native.ctext import NAMES
from anabranch.backends.native.expressions import Expr
from anabranch.backends.native.kernels import Plan
from anabranch.backends.native.poly import Size
from anabranch.ir import DType

WIDEST = 16  # Lanes of a vector, on any host.


def indent(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]


@dataclass
class Scope:
    """The body of a loop."""

    parent: Scope | None = None
    bound: frozenset[str] = frozenset()
    vector: str | None = None
    count: str = "V_LANES"
    lines: list[str] = field(default_factory=list)
    closing: list[str] = field(default_factory=list)  # What comes after all the lines.
    known: dict[Expr, str] = field(default_factory=dict)

    def outermost(self, variables: frozenset[str]) -> Scope:
        return self.parent.outermost(variables) if self.parent and variables <= self.parent.bound else self


class Statements(abc.ABC):
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.arguments: list[str] = []
        self._parameters: dict[tuple[str, str], str] = {}
        self._unpacking: list[str] = []
        self._loops: dict[str, str] = {}
        self._temporaries = 0

    @abc.abstractmethod
    def _value(self, expr: Expr, scope: Scope) -> str: ...

    def _parameter(self, ctype: str, argument: str) -> str:
        if (ctype, argument) not in self._parameters:
            place, member = len(self.arguments), "p" if ctype.endswith("*") else ctype
            self._parameters[ctype, argument] = f"p{place}"
            self._unpacking.append(f"{ctype}{' ' * (member != 'p')}p{place} = a[{place}].{member};")
            self.arguments.append(f"{{.{member} = {argument}}}")
        return self._parameters[ctype, argument]

    def _size(self, size: Size) -> str:
        return poly.integer(size) if isinstance(size, int) else self._parameter("i64", repr(size))

    def _name(self) -> str:
        self._temporaries += 1
        return f"t{self._temporaries - 1}"

    def _let(self, dtype: DType, text: str, scope: Scope, vector: object) -> str:
        name = self._name()
        scope.lines.append(f"{'v_' if vector else ''}{NAMES[dtype]} {name} = {text};")
        return name

    def _lanes(self, expr: Expr, scope: Scope) -> str:
        value = self._value(expr, scope)
        return value if scope.vector in expr.free else f"v_splat_{NAMES[expr.dtype]}({value})"

    def _apply(
        self, fn: str, result: DType, dtype: DType, operands: Sequence[str], scope: Scope, vector: object
    ) -> str:
        text = (ctext.vector if vector else ctext.scalar)(fn, result, dtype, operands)
        if text is not None:
            return self._let(result, text, scope, vector)
        lanes = [f"V_LANE({NAMES[dtype]}, {self._let(dtype, x, scope, True)}, lane)" for x in operands]
        name = self._let(result, "{0}", scope, True)
        each = f"V_LANE({NAMES[result]}, {name}, lane) = {ctext.scalar(fn, result, dtype, lanes)};"
        scope.lines.append(f"for (int lane = 0; lane < {scope.count}; lane++) {each}")
        return name
