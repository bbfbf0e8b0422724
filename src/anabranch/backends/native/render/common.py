"""The C that control code and procedures share: expressions, operands, and calls of routines."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Buffer, Expr, Size, Var, affine, routines
from anabranch.backends.native.render import arithmetic
from anabranch.backends.native.render.types import NAMES, describe, integer, literal, string

# Where calls are frequent, these have forms that handle the usual case without one.
_HOT_ROUTINES = {"new", "writable", "list_insert", "list_replace", "list_vacate", "list_delete"}
_RUN_STATE = {
    "constant": "cx->run->constants[{}]",
    "generator": "(ab_generator *)cx->run->generator",
    "turn": "cx->turn ^= 1",
}


def indent(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]


def braced(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{" if head else "{", *indent(lines), "}"]


def _wide(number: int) -> str:
    high, low = divmod(number, 2**62)
    return f"(__int128){number}" if abs(number) < 2**63 else f"(((__int128)1 << 62) * {high} + {low})"


class Renderer:
    def __init__(self, needs: set[str]) -> None:
        self.needs = needs
        self.symbols: dict[loops.Symbol, None] = {}  # Those that have been named.
        self.is_hot = False

    def name(self, symbol: loops.Symbol) -> str:
        self.symbols[symbol] = None
        return "V_LANES" if symbol is loops.LANES else symbol.name

    @staticmethod
    def declared(symbol: loops.Symbol) -> tuple[str, str]:
        """Its type and its declarator."""
        if isinstance(symbol, Var):
            return "v_" * symbol.is_vector + NAMES[symbol.dtype], symbol.name
        return NAMES[symbol.storage] if symbol.storage else "void", "*" + symbol.name

    def declaration(self, symbol: loops.Symbol) -> str:
        return " ".join(self.declared(symbol))

    def size(self, size: Size, start: str = "") -> str:
        """Added to `start`, with the constant last."""
        text = start
        for atoms, scale in sorted(affine.terms(size), key=lambda term: not term[0]):
            is_subtracted = bool(text) and -(2**31) < scale < 0
            text += " - " if is_subtracted else " + " * bool(text)
            scale = -scale if is_subtracted else scale
            text += " * ".join([integer(scale)] * (scale != 1 or not atoms) + [*map(self.atom, atoms)])
        return text

    def pointer(self, buffer: Buffer, offset: Size) -> str:
        return self.size(offset, self.name(buffer)) if offset != 0 else self.name(buffer)

    def atom(self, expr: Expr) -> str:
        """An expression that can be an operand."""
        return self.expr(expr) if expr.kind in ("const", "var", "load", "splat") else f"({self.expr(expr)})"

    def expr(self, expr: Expr) -> str:
        if isinstance(expr, Var):
            return self.name(expr)
        operands = [*map(self.atom, expr.operands)]
        match expr.kind:
            case "const":
                return literal(expr.detail, expr.dtype)
            case "index":
                return self.size(expr.address)
            case "load":
                return f"{self.name(expr.detail)}[{self.size(expr.address)}]"
            case "defined":
                return f"{self.name(expr.detail)} != 0"
            case "fits":
                return f"!__builtin_{expr.detail}_overflow({', '.join(operands)}, &(i64){{0}})"
            case "natural":
                terms = ([_wide(scale), *map(self.atom, atoms)] for atoms, scale in affine.terms(expr.address))
                return " + ".join(map(" * ".join, terms)) + " >= 0"
        return arithmetic.scalar(expr.kind, expr.dtype, expr.operands[-1].dtype, operands)

    def operand(self, operand: Any) -> str:
        match operand:
            case None:
                return "0"
            case Expr():
                return self.expr(operand)
            case int() | loops.Poly():
                return self.size(operand)
            case loops.Pointer(buffer, offset):
                return self.pointer(buffer, offset)
            case loops.Out(variable):
                return "&" + self.name(variable)
            case loops.Words(values):
                return f"(ab_word[]){{{', '.join(map(self.word, values)) or '{0}'}}}"
            case loops.Record(name, dict() as values):
                return f"&(ab_{name}){self.operand(values)}"
            case loops.Record(name, values):
                return f"({'i64' if name == 'size' else 'ab_' + name}[]){self.operand(values)}"
            case dict():
                given = (f".{name} = {self.operand(value)}" for name, value in operand.items() if value is not None)
                return f"{{{', '.join(given)}}}"
            case list() | tuple():
                return f"{{{', '.join(map(self.operand, operand))}}}"
            case loops.Signature(types, sees_state):
                return string("!" * sees_state + describe(types))
            case loops.Message(text, numbers):
                casts = (f"(long long)({self.size(number)})" for number in numbers)
                return ", ".join([string(text.replace("%", "%%").replace("{}", "%lld")), *casts])
            case loops.Option(name):
                return f"AB_{name.upper()}"
            case loops.RunState(name, number):
                return _RUN_STATE[name].format(number)
        raise TypeError(f"there is no C for the operand {operand!r}")

    @staticmethod
    def member(x: Any) -> str:
        """Of the word that holds an operand, a place or a symbol."""
        return NAMES[x.dtype] if isinstance(x, Expr) else "i64" if isinstance(x, (int, loops.Poly)) else "p"

    def word(self, operand: loops.Operand) -> str:
        return f"{{.{self.member(operand)} = {self.operand(operand)}}}"

    def call(self, routine: loops.Routine, arguments: Iterable[str]) -> str:
        name = routine.name + (f"_{NAMES[routine.dtype]}" if routine.dtype else "")
        if routine is routines.HOST:
            name = "cx->run->call"
        elif routine.library:
            self.needs.add(routine.library)
            name = ("hot_" if self.is_hot and name in _HOT_ROUTINES else "ab_") + name
        return f"{name}({', '.join(['cx'] * routine.has_context + [*arguments])})"

    def branch(self, statement: loops.If, then: list[str], otherwise: list[str]) -> list[str]:
        condition = self.expr(statement.condition)
        lines = braced(f"if (AB_RARE({condition}))" if statement.is_rare else f"if ({condition})", then)
        return [*lines[:-1], *braced("} else", otherwise)] if otherwise else lines
