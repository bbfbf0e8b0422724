"""Checks that a module is well formed.

Types are checked by running each rule again. Symbols are only names for equalities, and a rule makes new ones each
time, so the comparison is `types.fits`: the same structure, and no constant size that contradicts another.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anabranch.errors import Error
from anabranch.ir import ops
from anabranch.ir.dtypes import DType
from anabranch.ir.graph import Module, Node, Region, Value
from anabranch.ir.interface import patterns
from anabranch.ir.op import OPS, CertainFailure, Op, expect
from anabranch.ir.printer import Printer
from anabranch.ir.sizes import Expr
from anabranch.ir.types import BOOL, INT, ListType, ScalarType, TensorType, Type, dims, erase, fits

IMPURE = (ops.write, ops.view, ops.gather_view, ops.as_strided, ops.contiguous, ops.arranged, *ops.LAYOUT_QUERIES)
_DEVICE = re.compile(r"[a-z]{1,20}(:[0-9]{1,4})?")


class InvalidGraph(Error):
    """A module breaks a rule of the IR. The message shows the node that does."""


def is_type(value: Any) -> bool:
    """Whether `value` is a well-formed type, exact or loose."""
    if isinstance(value, ListType):
        return is_type(value.item)
    if isinstance(value, ScalarType):
        known = value.kind is int and type(value.value) in (int, Expr)
        return value.kind in (int, float, bool) and (value.value is None or known)
    return (
        isinstance(value, TensorType)
        and isinstance(value.dtype, DType)
        and _is_device(value.device)
        and _tuple_of(lambda dim: dim is None or type(dim) in (int, Expr))(value.shape)
    )


def _is_device(value: Any) -> bool:
    return type(value) is str and _DEVICE.fullmatch(value) is not None


def _exactly(*classes: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in classes


def _tuple_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: type(value) is tuple and all(map(test, value))


# What the annotations of a type rule's attributes demand. Back ends write these values into source code.
_ATTRIBUTES: dict[str, Callable[[Any], bool]] = {
    "int": _exactly(int),
    "bool": _exactly(bool),
    "str": _exactly(str),
    "float": _exactly(float, int),
    "bool | int | float": _exactly(bool, int, float),
    "DType": _exactly(DType),
    "Ints": _tuple_of(_exactly(int)),
    "tuple[int, ...]": _tuple_of(_exactly(int)),
    "tuple[bool, ...]": _tuple_of(_exactly(bool)),
    "tuple[Type, ...]": _tuple_of(is_type),
    "Type": is_type,
    "Pattern": lambda value: isinstance(value, patterns.Pattern),
    "np.ndarray": lambda value: isinstance(value, np.ndarray),
    "Callable[..., Any]": callable,
}
_OPERANDS = {"TensorType": TensorType, "ScalarType": ScalarType, "ListType": ListType}


@functools.cache
def _declaration(op: Op) -> tuple[list[str], str | None, dict[str, str]]:
    """The annotations of an operation's fixed operands, of its further ones, and of its attributes."""
    parameters = list(inspect.signature(op.rule).parameters.values())[1:]
    fixed = [p.annotation for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    rest = next((p.annotation for p in parameters if p.kind is p.VAR_POSITIONAL), None)
    return fixed, rest, {p.name: p.annotation for p in parameters if p.kind is p.KEYWORD_ONLY}


def check_pattern(pattern: patterns.Pattern, types: Sequence[Type], depth: int = 0) -> None:
    """Raise TypeError unless `pattern` can be built from a row of `types`. `depth` counts enclosing `Repeated`s."""
    if isinstance(pattern, (patterns.Leaf, patterns.Choice)):
        place = pattern.index if isinstance(pattern, patterns.Leaf) else pattern.tag
        expect(0 <= place < len(types), f"a pattern reads value {place} of {len(types)}")
        type_: Any = types[place]
        for _ in range(depth):
            expect(isinstance(type_, ListType), f"value {place} of a pattern is not a list")
            type_ = type_.item
        expect(isinstance(pattern, patterns.Leaf) or erase(type_) == INT, f"the tag {place} is not an int")
    if isinstance(pattern, patterns.Repeated):
        expect(patterns.leaves(pattern), "a repeated pattern has no leaf")
    for child in patterns.children(pattern):
        check_pattern(child, types, depth + isinstance(pattern, patterns.Repeated))


def _require_fit(actual: Sequence[Type], declared: Sequence[Type], what: str) -> None:
    expect(len(actual) == len(declared), f"{what}: there are {len(actual)}, not {len(declared)}")
    for place, (have, want) in enumerate(zip(actual, declared, strict=True)):
        if have is not want and not fits(have, want):
            show = Printer().type
            raise TypeError(f"{what}: number {place} is {show(have)}, not {show(want)}")


def _types(values: Sequence[Value]) -> list[Type]:
    return [value.type for value in values]


class _Verifier:
    def __init__(self, module: Module, pure: bool) -> None:
        self.module, self.pure = module, pure
        self.defined: set[Value] = set()
        self.visible: set[Value] = set()
        self.at: Node | None = None

    def define(self, values: Sequence[Value], node: Node | None) -> None:
        for value in values:
            expect(isinstance(value, Value) and is_type(value.type), "a value has no proper type")
            expect(value.is_list or None not in dims(value.type), "a value has a loose type")
            expect(value not in self.defined, "a value is defined twice")
            expect(value.node is node, "a value does not point to the node that defines it")
            self.defined.add(value)
        self.visible.update(values)

    def use(self, values: Sequence[Value], what: str) -> None:
        for place, value in enumerate(values):
            expect(isinstance(value, Value) and value in self.visible, f"{what} {place} is not defined at this point")

    def region(self, region: Region, owner: Node | None) -> None:
        self.define(region.params, None)
        for node in region.nodes:
            self.node(node)
        self.at = owner
        self.use(region.results, "the yielded value")
        self.visible.difference_update(region.params, *(node.results for node in region.nodes))

    def node(self, node: Node) -> None:
        self.at = node
        expect(OPS.get(node.op.name) is node.op, "the operation is unknown")
        expect(not self.pure or node.op not in IMPURE, "a pure module has no storages and no writes")
        self.use(node.operands, "operand")
        self.declared(node)
        count = {ops.if_: 2, ops.loop: 1, ops.probe: 1}.get(node.op, 0)
        expect(len(node.regions) == count, f"it has {len(node.regions)} regions, not {count}")
        for region in node.regions:
            self.region(region, node)
        self.define(node.results, node)
        if count:
            self.structure(node)
        else:
            self.inferred(node)
            self.references(node)

    def declared(self, node: Node) -> None:
        fixed, rest, attributes = _declaration(node.op)
        count = len(node.operands)
        expect(count == len(fixed) or (rest and count > len(fixed)), f"it has {count} operands, not {len(fixed)}")
        for place, operand in enumerate(node.operands):
            wanted = fixed[place] if place < len(fixed) else rest
            expect(isinstance(operand.type, _OPERANDS.get(wanted or "", object)), f"operand {place} is no {wanted}")
        given = node.attrs.keys() | (node.op.rule.__kwdefaults__ or {}).keys()
        expect(given == attributes.keys(), f"its attributes are {list(attributes)}")
        for name, value in node.attrs.items():
            test = _is_device if name == "device" else _ATTRIBUTES.get(attributes[name])
            expect(test is None or test(value), f"the attribute {name} is no proper {attributes[name]}")

    def inferred(self, node: Node) -> None:
        try:
            found, _ = node.op.infer(_types(node.operands), node.attrs)
        except CertainFailure as failure:
            expect(node.fallible, f"it always fails: {failure}")
        except (AttributeError, LookupError, ValueError, AssertionError, ArithmeticError) as error:
            raise TypeError(f"its type rule rejects it: {error!r}") from error
        else:
            _require_fit(_types(node.results), found, "its results")

    def structure(self, node: Node) -> None:
        operands, results = _types(node.operands), _types(node.results)
        if node.op is ops.probe:
            region = node.regions[0]
            expect(not region.params and not region.results, "the region of a probe takes and gives nothing")
            _require_fit(results, [INT], "its results")
            return
        expect(operands[0] == BOOL, "a condition is a bool")
        if node.op is ops.if_:
            for region in node.regions:
                expect(not region.params, "the sides of an `if` have no parameters")
                _require_fit(_types(region.results), results, "the values that a side yields")
            return
        body = node.regions[0]
        _require_fit(operands[1:], _types(body.params), "the initial values")
        _require_fit(_types(body.results), [BOOL, *_types(body.params)], "the values that the body yields")
        _require_fit(results, _types(body.params), "its results")

    def references(self, node: Node) -> None:
        """Check what the attributes refer to: operands, functions and the results of "main"."""
        operands, attrs = _types(node.operands), node.attrs
        if node.op is ops.emit:
            check_pattern(attrs["message"], operands)
        elif node.op is ops.check:
            check_pattern(attrs["error"], operands[1:])
        elif node.op is ops.store:
            results = self.module.main.results
            expect(0 <= attrs["result"] < len(results), "main has no such result")
            _require_fit([erase(operands[0])], [erase(results[attrs["result"]].type)], "the stored values")
        elif "callee" in attrs:
            expect(attrs["callee"] in self.module.functions, "the module has no such function")
            callee = self.module.functions[attrs["callee"]]
            if node.op in (ops.call, ops.checkpoint):
                _require_fit(operands, _types(callee.params), "the arguments")
                _require_fit(_types(callee.results), attrs["results"], "the results of the function")
            elif node.op is ops.batch_call:
                expect(len(operands) == len(callee.params) == len(attrs["batched"]), "it has the wrong arguments")


def verify(module: Module, *, pure: bool = False) -> None:
    """Raise `InvalidGraph` unless `module` is well formed. With `pure`, it must also have no storages and writes."""
    if "main" not in module.functions:
        raise InvalidGraph('the module has no function "main"')
    verifier = _Verifier(module, pure)
    for name, function in module.functions.items():
        try:
            verifier.at = None
            verifier.region(function, None)
        except TypeError as fault:
            where = "" if verifier.at is None else f"\n  {_show(module, verifier.at)}"
            raise InvalidGraph(f"in function {name!r}: {fault}{where}") from fault


def _show(module: Module, node: Node) -> str:
    """The node as `str(module)` has it, so that a reader can search for it."""
    try:
        printer = Printer()
        printer.module(module)
        return printer.shown[node][:400] + (f"  # {node.location}" if node.location else "")
    except (AttributeError, LookupError, TypeError):
        return repr(node)
