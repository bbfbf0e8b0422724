"""Gives a module the flat inputs and outputs of an ONNX model, with its calls inlined."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from anabranch.backends.onnx.probes import foresee
from anabranch.errors import InputError
from anabranch.ir import (
    Builder,
    DType,
    ListType,
    Module,
    Node,
    ScalarType,
    TensorType,
    Type,
    Value,
    as_value,
    ops,
    structure,
)
from anabranch.ir import sizes as sz
from anabranch.ir.interface import patterns as pat
from anabranch.ir.interface.matching import flatten, same
from anabranch.ir.interface.signature import Signature
from anabranch.ir.rewrite import Rewriter
from anabranch.ir.types import dims, erase, loosen

NUMBER_DTYPES = {bool: DType.bool, int: DType.int64, float: DType.float64}


@dataclass(frozen=True)
class Interface:
    """The results of "main" are each output in turn: its value and then, if it is optional, whether it is there."""

    inputs: list[tuple[str, Type]]  # With the types as captured, whose shared symbols name the dynamic axes.
    outputs: list[tuple[str, bool]]  # Each name, and whether it is optional.
    axis_names: Mapping[Any, str]  # For some symbols, what the user called them.


@dataclass(frozen=True)
class _Slot:
    """One output. `read` emits its value and whether this path returns it."""

    name: str
    type: Type
    read: Callable[[], Sequence[Any]]
    optional: bool = False


def as_tensor(value: Any) -> Value:
    """A number as a tensor of rank 0, which is what it is in ONNX."""
    if isinstance(value, Value) and not value.is_scalar:
        return value
    return ops.full(value, dtype=NUMBER_DTYPES[ops.kind_of(value)], device="cpu")


def fields(pattern: pat.Pattern) -> list[tuple[str, pat.Pattern]]:
    """The parts that hold leaves, in order, each with what it adds to their names."""
    match pattern:
        case pat.Const(dict(entries)):
            return [(f".{key}", pat.Const(value)) for key, value in entries.items()]
        case pat.Const(tuple(items) | list(items)):
            return [(f".{place}", pat.Const(item)) for place, item in enumerate(items)]
        case pat.Object(cls, items) if issubclass(cls.base_class, dict):
            keys = (key.value if isinstance(key, pat.Const) else place for place, key in enumerate(items[::2]))
            return [(f".{key}", value) for key, value in zip(keys, items[1::2], strict=True)]
        case pat.Object(cls, items, attributes):
            names = cls.fields if len(cls.fields) == len(items) else range(len(items))
            order = {name: place for place, name in enumerate(cls.fields)}
            named = sorted(attributes, key=lambda entry: order.get(entry[0], len(order)))
            return [(f".{name}", value) for name, value in (*zip(names, items, strict=True), *named)]
    return [("", child) for child in pat.children(pattern)]


def _number(pattern: pat.Pattern) -> Any:
    """The plain number in a constant, or None."""
    value = pattern.value if isinstance(pattern, pat.Const) else None
    return next((kind(value) for kind in NUMBER_DTYPES if isinstance(value, kind)), None)


def _leaves(pattern: pat.Pattern, name: str) -> Iterator[tuple[str, pat.Pattern]]:
    if isinstance(pattern, pat.Leaf) or _number(pattern) is not None:
        yield name, pattern
    for step, field in fields(pattern):
        yield from _leaves(field, name + step)


def _slots(pattern: pat.Pattern, name: str, row: Sequence[Value]) -> list[_Slot]:
    if isinstance(pattern, pat.Choice):
        return _merge(row[pattern.tag], [_slots(option, name, row) for option in pattern.options])
    if isinstance(pattern, pat.Repeated):
        first = row[pat.leaves(pattern)[0]]
        lists = [
            (step, row[leaf.index] if isinstance(leaf, pat.Leaf) else _filled(first, _number(leaf)))
            for step, leaf in _leaves(pattern, name)
        ]
        return [_Slot(step, erase(value.type), lambda value=value: [value, True]) for step, value in lists]  # type: ignore[misc]
    value = row[pattern.index] if isinstance(pattern, pat.Leaf) else _number(pattern)
    if value is None:
        return [slot for step, field in fields(pattern) for slot in _slots(field, name + step, row)]
    is_number = not isinstance(value, Value) or value.is_scalar
    type_ = TensorType(NUMBER_DTYPES[ops.kind_of(value)], ()) if is_number else erase(value.type)
    return [_Slot(name, type_, lambda: [as_tensor(value), True])]


def _filled(like: Value, number: Any) -> Value:
    """A list of `number`, as long as another list, which may be undefined."""
    empty = ops.list_new(item=ScalarType(type(number)))
    return structure.count_up(ops.list_len(like), [empty], lambda _, items: [ops.list_append(items, number)])[0]


def _merge(tag: Value, options: list[list[_Slot]]) -> list[_Slot]:
    """Outputs that hold the slots of each option in order. Options share an output wherever the types allow."""
    columns: list[dict[int, _Slot]] = []
    for number, slots in enumerate(options):
        start = 0
        for slot in slots:
            fitting = (at for at in range(start, len(columns)) if next(iter(columns[at].values())).type == slot.type)
            if (place := next(fitting, None)) is None:
                columns.insert(place := start, {})
            columns[place][number], start = slot, place + 1

    def merged(column: dict[int, _Slot]) -> _Slot:
        first, total = next(iter(column.values())), len(column) == len(options)

        def read(left: Sequence[int] = tuple(column)) -> Sequence[Any]:
            if not left:
                return [ops.undefined(type=first.type), False]
            if total and len(left) == 1:
                return column[left[0]].read()
            return structure.branch(tag.eq(left[0]), column[left[0]].read, lambda: read(left[1:]))

        return replace(first, read=read, optional=not total or any(slot.optional for slot in column.values()))

    return [merged(column) for column in columns]


class _Inliner(Rewriter):
    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        if node.op is ops.call:
            return self.region(self.source.functions[node.attrs["callee"]], operands)
        if node.op is ops.probe:
            return [foresee(self, node.regions[0].nodes)]
        return [] if node.op in (ops.emit, ops.store) else super().node(node, operands)


def _defaults(module: Module, signature: Signature, omitted: Collection[str]) -> dict[str, dict[int, Any]]:
    """For each omitted parameter whose default holds no tensor, the numbers that it gives to inputs."""
    found: dict[str, dict[int, Any]] = {}
    types = [param.type for param in module.main.params]
    for parameter in signature.parameters:
        numbers = all(isinstance(types[place], ScalarType) for place in pat.leaves(parameter.pattern))
        if parameter.name in omitted and parameter.has_default and numbers:
            flatten(parameter.pattern, parameter.default, types, found.setdefault(parameter.name, {}))
    return found


def _inputs(module: Module, signature: Signature, skipped: Collection[str]) -> list[tuple[str, Type, Any]]:
    """Each input's name and type, and its position among the parameters of "main" or the constant that it must be."""
    params = module.main.params
    found: list[tuple[str, Type, Any]] = []
    for parameter in signature.parameters:
        for name, leaf in () if parameter.name in skipped else _leaves(parameter.pattern, parameter.name):
            if isinstance(leaf, pat.Leaf):
                found.append((name, params[leaf.index].type, leaf.index))
            elif type(number := _number(leaf)) is not bool:
                found.append((name, ScalarType(type(number)), pat.Const(number)))
    state = range(signature.arguments, len(params))
    # State that is rebound may be undefined, and then has any sizes.
    forget = {carry.input: erase for carry in signature.carries}
    return found + [(params[at].name or f"input{at}", forget.get(at, loosen)(params[at].type), at) for at in state]


def _require_captured_sizes(inputs: list[tuple[str, Type, Any]], values: Sequence[Value]) -> None:
    """A runtime checks the constant sizes of a tensor, but not shared symbols, bounds or pinned numbers."""
    first: dict[Any, tuple[str, Any]] = {}
    for (name, type_, source), value in zip(inputs, values, strict=True):
        if isinstance(source, pat.Const):
            structure.require(value.eq(source.value), InputError, f"{name} must be {source.value}")
        for axis, dim in enumerate(() if isinstance(type_, ListType) else dims(type_)):
            if dim is None:
                continue
            size = value if value.is_scalar else value.size(axis)
            other, wanted = ("the example", dim) if isinstance(dim, int) else first.setdefault(dim, (name, size))
            structure.require(ops.apply("eq", size, wanted), InputError, f"a size of {name} does not match {other}")
            if sz.lower(dim) >= 0:
                structure.require(size >= int(sz.lower(dim)), InputError, f"{name} is too small")


def _with_shared_sizes(inputs: list[tuple[str, Type, Any]], values: Sequence[Value]) -> list[Value]:
    """The inputs, with one symbol for each size that the checks found equal, so that outputs get its name."""
    first: dict[Any, Any] = {}
    found = []
    for (name, type_, _), value in zip(inputs, values, strict=True):
        if isinstance(type_, TensorType) and None not in type_.shape:
            shape = [first.setdefault(dim, value.size(axis)) for axis, dim in enumerate(type_.shape)]
            value = value if all(map(same, shape, value.shape)) else _resized(name, value, shape)
        found.append(value)
    return found


def _resized(name: str, value: Value, shape: Sequence[Any]) -> Value:
    def refuse() -> list[None]:
        structure.require(False, InputError, f"a size of {name} does not match another input")
        return [None]

    agree = functools.reduce(operator.and_, (ops.apply("eq", *pair) for pair in zip(shape, value.shape, strict=True)))
    return structure.branch(agree, lambda: [ops.reshape(value, *shape)], refuse)[0]


def _unique(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def flatten_interface(
    module: Module,
    signature: Signature,
    written: Sequence[int],
    axis_names: Mapping[tuple[int, int], str],
    omitted: Collection[str],
) -> tuple[Module, Interface]:
    defaults = _defaults(module, signature, omitted)
    inputs = _inputs(module, signature, defaults)
    slots: list[_Slot] = []
    names = {source: name for name, _, source in inputs}

    def main(*values: Value) -> list[Any]:
        _require_captured_sizes(inputs, values)
        given = dict(zip((source for _, _, source in inputs), _with_shared_sizes(inputs, values), strict=True))
        given.update((place, as_value(number)) for row in defaults.values() for place, number in row.items())
        row = _Inliner(module).region(module.main, [given[place] for place in range(len(module.main.params))])
        slots.extend(_slots(signature.result, "output", row))
        for update in signature.updates:
            path = "".join(f".{step}" for _, step in update.path)
            slots.extend(_slots(update.pattern, f"{update.parameter}{path}.next", row))
        final = {place: len(row) - len(written) + number for number, place in enumerate(written)}
        final.update((carry.input, carry.result) for carry in signature.carries)
        for place in sorted(final):
            slots.extend(_slots(pat.Leaf(final[place]), f"{names[place]}.next", row))
        if not slots:  # A model needs an output.
            nothing = TensorType(DType.float32, ())
            slots.append(_Slot("output", nothing, lambda: [ops.undefined(type=nothing), False], True))
        return [value for slot in slots for value in slot.read()[: 1 + slot.optional]]

    with Builder() as builder:
        types = [loosen(type_) if isinstance(type_, TensorType) else erase(type_) for _, type_, _ in inputs]
        structure.function("main", types, main)
    taken: set[str] = set()
    return builder.module, Interface(
        [(_unique(name, taken), type_) for name, type_, _ in inputs],
        [(_unique(slot.name, taken), slot.optional) for slot in slots],
        {module.main.params[place].type.shape[axis]: name for (place, axis), name in axis_names.items()},
    )
