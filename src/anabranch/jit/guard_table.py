"""From the Python of a capture's guards to the steps that `runtime/guards.c` runs.

Most guards walk the same objects in every call: modules, their dicts, their weights. So that walk is made once, here,
and the table only confirms that each link still leads where it did. Links out of one dict are confirmed together.
What depends on the arguments, or has been seen to change, is fetched and tested at each call.
"""

from __future__ import annotations

import ast
import builtins
import collections
import gc
import operator
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from anabranch.capture.outside import Guards, builtin_slot, read_slot
from anabranch.capture.values import CONTENTS, MISSING, is_heap_type
from anabranch.ir import matching
from anabranch.torchlib import private

# As in guards.c.
SAME, GET, SPACE, ATTRIBUTE, ITEM, TYPE, APPLY, CALL, NEW_TUPLE = range(9)
KEEP, PUT, IS, EQUAL, IN, TRUE, FALSE, TENSOR = range(8)
_DEVICE, _DTYPE, _RANK = range(3)

Place = tuple[int, int, int | None]  # Of an expression in the source.
Step = tuple[int, int, int, int, int, int]
_COMPARISONS = {ast.Is: IS, ast.Eq: EQUAL, ast.In: IN}
_DICTS, _SCALARS = (dict, collections.OrderedDict), (int, float, str, bool)
_LINKS: dict[int, Callable[[Any, Any], Any]] = {
    GET: lambda owner, key: dict.get(owner, key, MISSING),
    SPACE: lambda owner, _: owner.__dict__,
    ATTRIBUTE: getattr,
    ITEM: operator.getitem,
    TYPE: lambda owner, _: type(owner),
}
_FIELDS_AT = {SPACE: -24, ATTRIBUTE: 64, ITEM: 24}  # Where a fetch is likely to look, from the start of an object.
_DLPACK_CPU = 1


class _Fetch(NamedTuple):
    """An operand is the id of a constant, which is even, or twice the number of a variable plus one."""

    how: int
    a: int
    b: int = 0


class Table:
    def __init__(self, guards: Guards, may_assume: Callable[[Place, Any], bool]) -> None:
        self.names, self.may_assume = {**guards.names, "midway": False}, may_assume
        self.variables, self.count = {"args": 1, "kwargs": 3}, 2
        self.constants: dict[int, Any] = {0: None}
        self.assumed: dict[Place, Any] = {}
        self.steps: dict[Step, list[int]] = {}  # Each with the addresses that it will read.
        self.watched: dict[int, dict[Step, None]] = collections.defaultdict(dict)  # Steps by the id of their dict.
        self.facts: dict[int, list[int]] = {}  # By operand, in the order of the TENSOR steps that test them.
        self.line = 0
        for line in guards.lines:  # One at a time, since the tree of a large model's takes tens of megabytes.
            self.line += 1
            match ast.parse(line).body[0]:
                case ast.Assign([ast.Name(name)], value):
                    self.variables[name] = self.operand(value)
                case ast.If(ast.UnaryOp(ast.Not(), test), [ast.Return()]):
                    self.require(test)
                case ast.Return(ast.expr() as value):
                    self.keep(self.fetch(value))
                case _:
                    raise ValueError(f"not a line of guards: {line}")

    @classmethod
    def empty(cls) -> Table:
        """One that never holds."""
        return cls(Guards(print, ["if not False: return"], {}), lambda place, value: False)

    def add(self, fetch: _Fetch, use: int, c: int = 0, number: int = 0) -> None:
        step = fetch.a, fetch.b, c, number, fetch.how, use
        if not (fetch.a | fetch.b | c) & 1 and (source := self.only_dict(fetch, use)):
            self.watched[source][step] = None
        else:
            objects = [x for x in (fetch.a, c if use == IS else 0) if x and not x & 1]
            self.steps[step] = [*objects, *(x + _FIELDS_AT.get(fetch.how, 0) for x in objects[:1])]
            if use == TENSOR and type(tensor := self.known(fetch.a)) in (torch.Tensor, torch.nn.Parameter):
                self.steps[step] += private.places_in_memory(tensor)

    def only_dict(self, fetch: _Fetch, use: int) -> int | None:
        """The dict whose contents alone decide a test of constants."""
        if (fetch.how, use) in ((GET, IS), (ITEM, IS), (SAME, FALSE)):
            return fetch.a if type(self.known(fetch.a)) in _DICTS else None
        # Not an OrderedDict, whose order can change while its version stays.
        lists_keys = (fetch.how, use) == (APPLY, EQUAL) and self.known(fetch.a) is tuple
        return fetch.b if lists_keys and type(self.known(fetch.b)) is dict else None

    def constant(self, value: Any) -> int:
        self.constants[id(value)] = value
        return id(value)

    def known(self, operand: int) -> Any:
        """The value of a constant, or else None."""
        return self.constants.get(operand)

    def keep(self, fetch: _Fetch) -> int:
        self.add(fetch, KEEP, number=self.count)
        self.count += 1
        return 2 * self.count - 1

    def operand(self, node: ast.expr) -> int:
        fetch = self.fetch(node)
        return fetch.a if fetch.how == SAME else self.keep(fetch)

    def fetch(self, node: ast.expr) -> _Fetch:
        """A link between constants gives a constant, and leaves a step that confirms it."""
        fetch = self.read(node)
        if fetch.how not in _LINKS or (fetch.a | fetch.b) & 1:
            return fetch
        owner, key = self.known(fetch.a), self.known(fetch.b)
        place = self.line, node.col_offset, node.end_col_offset
        try:
            value, again = _LINKS[fetch.how](owner, key), _LINKS[fetch.how](owner, key)
        except Exception:
            return fetch
        if value is not again or not self.may_assume(place, value):
            return fetch
        self.assumed[place] = value
        # Only instances of a heap type can be given another class.
        is_final = not is_heap_type(type(owner)) if fetch.how == TYPE else type(owner) is tuple
        if not is_final:
            self.add(fetch, IS, self.constant(value))
        return _Fetch(SAME, self.constant(value))

    def read(self, node: ast.expr) -> _Fetch:
        match node:
            case ast.Name(name) if name in self.variables:
                return _Fetch(SAME, self.variables[name])
            case ast.Name(name):
                return _Fetch(SAME, self.constant(self.names[name] if name in self.names else getattr(builtins, name)))
            case ast.Constant(value):
                return _Fetch(SAME, self.constant(sys.intern(value) if isinstance(value, str) else value))
            case ast.Tuple(items):
                return _Fetch(SAME, self.tuple_of([self.operand(item) for item in items]))
            case ast.Attribute(owner, name):
                x = self.operand(owner)
                # The object's own dict, and not something that its class makes up.
                cls = type(self.known(x))
                is_plain = name == "__dict__" and builtin_slot(cls, name) and not issubclass(cls, type)
                return _Fetch(SPACE, x) if is_plain else _Fetch(ATTRIBUTE, x, self.constant(sys.intern(name)))
            case ast.Subscript(owner, key):
                return _Fetch(ITEM, self.operand(owner), self.operand(key))
            case ast.Call(ast.Attribute(owner, "get"), [key, ast.Name("MISSING")], []):
                x = self.operand(owner)
                if type(self.known(x)) is types.MappingProxyType:  # The namespace of a class.
                    x = self.constant(*gc.get_referents(self.known(x)))
                return _Fetch(GET, x, self.operand(key))
            case ast.Call(function, arguments, []) if not any(isinstance(x, ast.Starred) for x in arguments):
                return self.call(self.operand(function), [self.operand(x) for x in arguments])
        used = sorted({part.id for part in ast.walk(node) if isinstance(part, ast.Name)} & self.variables.keys())
        in_python = eval(f"lambda {', '.join(used)}: ({ast.unparse(node)})", self.names)
        return self.call(self.constant(in_python), [self.variables[name] for name in used])

    def call(self, function: int, operands: list[int]) -> _Fetch:
        known, first = self.known(function), self.known(operands[0]) if operands else None
        if known is type and len(operands) == 1:
            return _Fetch(TYPE, *operands)
        if known is len and type(first) is tuple:
            return _Fetch(SAME, self.constant(len(first)))
        if known is matching.same and operands[0] == operands[1]:
            return _Fetch(SAME, self.constant(True))
        if known is read_slot and type(first) is types.CellType and known(first, CONTENTS) is not MISSING:
            return _Fetch(ATTRIBUTE, operands[0], self.constant("cell_contents"))
        return (
            _Fetch(APPLY, function, *operands)
            if len(operands) == 1
            else _Fetch(CALL, function, self.tuple_of(operands))
        )

    def tuple_of(self, operands: list[int]) -> int:
        if not any(x & 1 for x in operands):
            return self.constant(tuple(map(self.known, operands)))
        made = self.keep(_Fetch(NEW_TUPLE, self.constant(len(operands))))
        for place, item in enumerate(operands):
            self.add(_Fetch(SAME, item), PUT, made, place)
        return made

    def require(self, test: ast.expr, truth: bool = True) -> None:
        match test:
            case ast.UnaryOp(ast.Not(), inner):
                self.require(inner, not truth)
            case ast.BoolOp(op, parts) if isinstance(op, ast.And) == truth:
                for part in parts:
                    self.require(part, truth)
            case ast.BoolOp(ast.Or(), [first, ast.Name("midway")]):
                self.require(first)
            case _ if truth and (found := self.tensor_facts(test)):
                x = self.variables[found[0]]
                if x not in self.facts:
                    self.add(_Fetch(SAME, x), TENSOR)
                facts = self.facts.setdefault(x, [-1, -1, -1])
                facts[found[1] : found[1] + len(found[2])] = found[2]
            case ast.Compare(left, [op], [right]) if truth and type(op) in _COMPARISONS:
                other, use = self.operand(right), _COMPARISONS[type(op)]
                fetch = self.fetch(left)
                if fetch.how != SAME or not self.always(use, fetch.a, other):
                    self.add(fetch, use, other)
            case _:
                if (fetch := self.fetch(test)) != (SAME, id(truth), 0):
                    self.add(fetch, TRUE if truth else FALSE)

    def always(self, use: int, first: int, second: int) -> bool:
        a, b = self.known(first), self.known(second)
        return first == second if use == IS else use == EQUAL and type(a) in _SCALARS and type(b) in _SCALARS and a == b

    def tensor_facts(self, test: ast.expr) -> tuple[str, int, list[int]] | None:
        """A test that DLPack answers without making objects: the tensor's name, the first fact, and the values."""
        match test:
            case ast.Attribute(ast.Name(x), "is_cpu"):
                return x, _DEVICE, [_DLPACK_CPU]
            case ast.Compare(ast.Attribute(ast.Name(x), "dtype"), [ast.Is()], [ast.Name(dtype)]):
                return (x, _DTYPE, [code]) if (code := _DLPACK_DTYPES.get(self.names[dtype])) else None
            case ast.Compare(ast.Attribute(ast.Name(x), "ndim"), [ast.Eq()], [ast.Constant(int(rank))]):
                return x, _RANK, [rank]
            case ast.Compare(ast.Attribute(ast.Name(x), "shape"), [ast.Eq()], [ast.Tuple() as sizes]):
                return x, _RANK, [len(sizes.elts), *ast.literal_eval(sizes)]
        return None


_DLPACK_DTYPES = {
    dtype: kind << 8 | 8 * dtype.itemsize
    for kind, dtypes in {
        0: (torch.int8, torch.int16, torch.int32, torch.int64),
        1: (torch.uint8,),
        2: (torch.float32, torch.float64),
        6: (torch.bool,),
    }.items()
    for dtype in dtypes
}
