"""Reads the text form back. The text may come from anywhere: it is bounded, and it only ever becomes data.

A parsed module is as its text says. `verify` it, and rebuild it before relying on its sizes or on which nodes can fail.
"""

from __future__ import annotations

import dataclasses
import json
import keyword
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from anabranch.errors import Error
from anabranch.ir import constants, sizes
from anabranch.ir.dtypes import DType
from anabranch.ir.graph import Location, Module, Node, Region, Value
from anabranch.ir.interface import ndarrays
from anabranch.ir.interface.patterns import (
    BASES,
    CONVERSIONS,
    Choice,
    ClassRef,
    Const,
    Formatted,
    Leaf,
    Object,
    Pattern,
    Repeated,
    Text,
    stand_in,
)
from anabranch.ir.op import OPS
from anabranch.ir.printer import PLAIN_NAME
from anabranch.ir.types import ListType, ScalarType, TensorType, Type

MAX_CHARACTERS = 64 * 2**20
MAX_NESTING = 100  # Of regions, types, sizes and patterns, all counted together.
MAX_CALLERS = 200
MAX_RANK = 32
MAX_DIGITS = 80

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_TOKEN = re.compile(
    rf"(?:\s|#[^\n]*)*+({_STRING}|%(?:{_STRING}|[A-Za-z0-9_.]+)|[0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?"
    rf"|{PLAIN_NAME.pattern}|\S|\Z)"
)
_SYMBOL = re.compile(r"[spi][0-9]+")
_LEAF = re.compile(r"_[0-9]{1,9}")
_LOWER_BOUNDS = {"s": 0, "p": 1, "i": None}
_WORDS = {"None": None, "True": True, "False": False}
_KINDS = {"int": int, "float": float, "bool": bool}
T = TypeVar("T")


class ParseError(Error):
    """Text is not a module, or is beyond the limits on size and nesting."""


class Parser:
    """`objects` are what `$n` refers to: see `Printer`."""

    def __init__(self, text: str, objects: Sequence[Any] = ()) -> None:
        if len(text) > MAX_CHARACTERS:
            raise ParseError(f"the text has {len(text)} characters, and the limit is {MAX_CHARACTERS}")
        self.text, self.objects = text, objects
        self.token, self.start, self.end = "", 0, 0
        self.depth = 0
        self.values: dict[str, Value] = {}
        self.symbols: dict[str, sizes.Expr] = {}
        self.places: dict[int, tuple[Location, int]] = {}
        self.location: Location | None = None
        self.next()

    def whole(self, read: Callable[[], T]) -> T:
        """Run one of the reading methods, which must use up the text."""
        try:
            found = read()
        except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError, RuntimeError) as error:
            raise self.error(f"a malformed constant ({error})") from error
        if self.token:
            raise self.unexpected("the end")
        return found

    def error(self, message: str) -> ParseError:
        line = self.text.count("\n", 0, self.start) + 1
        return ParseError(f"line {line}: {message[:300]}")

    def unexpected(self, wanted: str) -> ParseError:
        return self.error(f"expected {wanted}, found {repr(self.token[:40]) if self.token else 'the end'}")

    def next(self) -> str:
        found = _TOKEN.match(self.text, self.end)
        assert found
        token, self.token, (self.start, self.end) = self.token, found[1], found.span(1)
        return token

    def accept(self, token: str) -> bool:
        return self.token == token and bool(self.next())

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.unexpected(repr(token))

    @contextmanager
    def nested(self) -> Iterator[None]:
        if self.depth >= MAX_NESTING:
            raise self.error(f"the nesting is deeper than the limit of {MAX_NESTING}")
        self.depth += 1
        yield
        self.depth -= 1

    def series(self, read: Callable[[], T], brackets: str = "()") -> list[T]:
        self.expect(brackets[0])
        found: list[T] = []
        with self.nested():
            while not self.accept(brackets[1]):
                if found:
                    self.expect(",")
                found.append(read())
        return found

    def count(self) -> int:
        if not (self.token.isascii() and self.token.isdigit() and len(self.token) <= MAX_DIGITS):
            raise self.unexpected("a whole number")
        return int(self.next())

    def string(self) -> str:
        if len(self.token) < 2 or self.token[0] != '"':
            raise self.unexpected("a string")
        return json.loads(self.next())

    def dim(self) -> Any:
        if self.accept("?"):
            return None
        total: Any = 0
        sign = -1 if self.accept("-") else 1
        while sign:
            term = sign * self.factor()
            while self.accept("*"):
                term = self.bounded(term * self.factor())
            total = self.bounded(total + term)
            sign = 1 if self.accept("+") else -1 if self.accept("-") else 0
        return total

    def bounded(self, dim: Any) -> Any:
        if any(abs(number) >= 10**MAX_DIGITS for _, number in getattr(dim, "terms", [((), dim)])):
            raise self.error("a size is too large")
        return dim

    def factor(self) -> Any:
        if _SYMBOL.fullmatch(self.token):
            if self.token not in self.symbols:
                self.symbols[self.token] = sizes.symbol(_LOWER_BOUNDS[self.token[0]])
            return self.symbols[self.next()]
        if self.token in sizes.FUNCTIONS:
            function, arguments = sizes.FUNCTIONS[self.next()], self.series(self.dim)
            if None in arguments:
                raise self.error("an unknown size inside an expression")
            return function(*arguments)
        return self.count()

    def type(self) -> Type:
        if self.token not in ("list", *_KINDS) and self.token not in DType.__members__:
            raise self.unexpected("a type")
        name = self.next()
        if name == "list":
            (item,) = self.series(self.type, "<>")
            return ListType(item)
        if name in _KINDS and (name != "bool" or self.token != "["):
            return ScalarType(_KINDS[name], *(self.series(self.dim) if name == "int" and self.token == "(" else ()))
        shape = self.series(self.dim, "[]")
        if len(shape) > MAX_RANK:
            raise self.error(f"the rank {len(shape)} is above the limit of {MAX_RANK}")
        return TensorType(DType(name), tuple(shape), self.string() if self.accept("@") else "cpu")

    def dtype(self) -> DType:
        if self.token not in DType.__members__:
            raise self.unexpected("a dtype")
        return DType(self.next())

    def attribute(self) -> Any:
        if self.token == "(":
            return tuple(self.series(self.attribute))
        if self.token == "<":
            (pattern,) = self.series(self.pattern, "<>")
            return pattern
        if self.accept("dtype"):
            (dtype,) = self.series(self.dtype)
            return dtype
        if self.accept("array"):
            parts: list[Any] = self.series(lambda: self.dtype() if self.token[:1].isalpha() else self.literal())
            dtype, shape, numbers = parts
            if len(shape) > MAX_RANK or not all(type(number) in (bool, int, float) for number in numbers):
                raise self.error("a malformed array")
            with np.errstate(over="ignore"):
                return np.array(numbers, dtype.numpy).reshape(shape)
        is_type = self.token in ("list", *_KINDS) or self.token in DType.__members__
        return self.type() if is_type else self.literal()

    def literal(self) -> Any:
        if self.token in _WORDS:
            return _WORDS[self.next()]
        if self.token == "(":
            return tuple(self.series(self.literal))
        if self.token.startswith('"'):
            return self.string()
        if self.token in constants.MAKERS:
            return constants.MAKERS[self.next()](*self.series(self.literal))
        if self.accept("$"):
            if (place := self.count()) >= len(self.objects):
                raise self.error(f"there is no object ${place}")
            return self.objects[place]
        sign = -1 if self.accept("-") else 1
        if self.token in ("inf", "nan") or ("0" <= self.token[:1] <= "9" and not self.token.isdigit()):
            return sign * float(self.next())
        return sign * self.count()

    def pattern(self) -> Pattern:
        if _LEAF.fullmatch(self.token):
            return Leaf(int(self.next()[1:]))
        if self.token in ("each", "choice", "text", "format", "shared"):
            word = self.next()
            match word, self.series(self.pattern):
                case "each", [item]:
                    return Repeated(item)
                case "choice", [Leaf(tag), *options] if options:
                    return Choice(tag, tuple(options))
                case "shared", [Const(int(identity)), Object() | Repeated() as inner]:
                    return dataclasses.replace(inner, identity=identity)
                case "text", parts:
                    return Text(tuple(parts))
                case "format", [value]:
                    return Formatted(value)
                case "format", [value, Const(str(conversion)), Const(str(spec))] if conversion in CONVERSIONS:
                    return Formatted(value, conversion, spec)
            raise self.error(f"a malformed `{word}` pattern")
        if self.accept("class"):
            return self.object(self.class_(self.series(self.literal)))
        if self.text.startswith("{", self.end) and (self.token in BASES or constants.is_error(self.token)):
            name = self.next()
            return self.object(ClassRef(name, name))
        return Const(self.literal())

    def class_(self, details: list[Any]) -> ClassRef:
        match details:
            case [str(name), str(base), tuple(fields), *origin] if base in BASES | ndarrays.BASES or constants.is_error(
                base
            ):
                # Python makes source code from the fields of a dataclass.
                if all(type(f) is str and f.isidentifier() and not keyword.iskeyword(f) for f in fields):
                    ref = ClassRef(name, base, fields, constants.library_class(name, *origin) if origin else None)
                    if not any(field.startswith("__") for field in fields) and stand_in(ref):
                        return ref
        raise self.error("a malformed class")

    def object(self, ref: ClassRef) -> Object:
        items: list[Pattern] = []
        attributes: list[tuple[str, Pattern]] = []

        def entry() -> None:
            first = self.pattern()
            if isinstance(first, Const) and type(first.value) is str and self.accept(":"):
                attributes.append((first.value, self.pattern()))
            else:
                items.append(first)

        self.series(entry, "{}")
        if issubclass(ref.base_class, dict) and len(items) % 2:
            raise self.error("a dict has a key with no value")
        return Object(ref, tuple(items), tuple(attributes))

    def definition(self) -> Value:
        if len(self.token) < 2 or self.token[0] != "%":
            raise self.unexpected("a new value")
        if self.token in self.values:
            raise self.error(f"{self.token} is defined twice")
        token = self.next()
        self.expect(":")
        name = json.loads(token[1:]) if token[1] == '"' else None if token[1].isdigit() else token[1:]
        self.values[token] = value = Value(self.type(), None, name)
        return value

    def use(self) -> Value:
        if self.token not in self.values:
            raise self.unexpected("a value that is defined")
        return self.values[self.next()]

    def commas(self, read: Callable[[], Value]) -> list[Value]:
        found = [read()] if self.token.startswith("%") else []
        while found and self.accept(","):
            found.append(read())
        return found

    def place(self) -> tuple[Location, int]:
        if (number := self.count()) not in self.places:
            raise self.error(f"there is no place {number}")
        return self.places[number]

    def declare_place(self) -> None:
        number, file, line, function = self.count(), self.string(), self.count(), self.string()
        caller, depth = self.place() if self.accept("from") else (None, 0)
        if depth > MAX_CALLERS:
            raise self.error(f"a place has more than {MAX_CALLERS} callers")
        self.places[number] = Location(file, line, function, caller), depth + 1

    def node(self) -> Node:
        results = self.commas(self.definition)
        if results:
            self.expect("=")
        if self.token not in OPS:
            raise self.unexpected("an operation")
        node = Node(OPS[self.next()], [], {}, self.location, [], results, self.accept("!"))
        for result in results:
            result.node = node

        def argument() -> None:
            if self.token.startswith("%"):
                node.operands.append(self.use())
            else:
                name = self.next()
                self.expect("=")
                node.attrs[name] = self.attribute()

        self.series(argument)
        while self.accept("else") if node.regions else self.token in ("(", "{"):
            node.regions.append(self.region())
        return node

    def region(self) -> Region:
        region = Region(self.series(self.definition) if self.token == "(" else [])
        self.expect("{")
        with self.nested():
            while not self.accept("yield"):
                if self.accept("place"):
                    self.declare_place()
                elif self.accept("at"):
                    self.location = None if self.accept("None") else self.place()[0]
                else:
                    region.nodes.append(self.node())
        region.results = self.commas(self.use)
        self.expect("}")
        return region

    def module(self) -> Module:
        module = Module()
        while self.token or not module.functions:
            self.expect("function")
            name = self.next() if PLAIN_NAME.fullmatch(self.token) else self.string()
            if name in module.functions:
                raise self.error(f"the function {name!r} is defined twice")
            module.functions[name] = self.region()
        return module


def parse_module(text: str, objects: Sequence[Any] = ()) -> Module:
    """The module that a `Printer` printed as `text`, given that printer's `objects`."""
    parser = Parser(text, objects)
    return parser.whole(parser.module)


def parse_pattern(text: str) -> Pattern:
    parser = Parser(text)
    return parser.whole(parser.pattern)
