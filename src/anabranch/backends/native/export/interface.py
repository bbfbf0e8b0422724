"""The flat inputs and outputs of an exported program: as tables for model.c, and in words for its header."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anabranch.backends.native.export.weights import Weights
from anabranch.backends.native.loops import NUMBERS
from anabranch.backends.native.render.description import Stored, comment, description
from anabranch.ir import DType, ListType, Module, ScalarType, TensorType, Type, sizes
from anabranch.ir.interface import patterns as pat
from anabranch.ir.interface.nested import filled
from anabranch.ir.interface.signature import Signature
from anabranch.ir.types import dims

_SMALLEST, _LARGEST = -(2**63), 2**63 - 1


@dataclass(frozen=True)
class Output:
    """A result that is returned when output `tag` equals `option`, or always if `tag` is -1."""

    name: str
    result: int
    tag: int = -1
    option: int = 0


def _element(type_: Type) -> tuple[DType, int, int]:
    """The dtype, the rank, and the levels of lists around them."""
    if isinstance(type_, ListType):
        dtype, rank, lists = _element(type_.item)
        return dtype, rank, lists + 1
    return (NUMBERS[type_.kind], 0, 0) if isinstance(type_, ScalarType) else (type_.dtype, type_.rank, 0)


def _fields(pattern: pat.Object) -> list[tuple[Any, pat.Pattern]]:
    """The parts of an object, each with its key, name or position."""
    items = pattern.items
    if issubclass(pattern.cls.base_class, dict):
        keys = [key.value if isinstance(key, pat.Const) else place for place, key in enumerate(items[::2])]
        return list(zip(keys, items[1::2], strict=True))
    names = pattern.cls.fields if len(pattern.cls.fields) == len(items) else range(len(items))
    return [*zip(names, items, strict=True), *pattern.attributes]


class Interface:
    def __init__(self, module: Module, signature: Signature, written: Sequence[int]) -> None:
        self.signature, self.types = signature, [param.type for param in module.main.params]
        self.result_types = [result.type for result in module.main.results]
        self.names = [param.name or f"input{place}" for place, param in enumerate(module.main.params)]
        self.symbols: dict[Any, int] = {}
        self.outputs: list[Output] = []
        final = {place: len(self.result_types) - len(written) + number for number, place in enumerate(written)}
        self.carried = {place: result for place, result in final.items() if place >= signature.arguments}
        self.carried.update((carry.input, carry.result) for carry in signature.carries)
        # What the caller gets, in words.
        self.returns = [f"The result is {self._add_outputs(signature.result, 'result')}."]
        changed = [
            (".".join(map(str, [u.parameter, *(step for _, step in u.path)])), u.pattern) for u in signature.updates
        ]
        changed += [(self.names[place], pat.Leaf(final[place])) for place in written if place < signature.arguments]
        for name, pattern in changed:
            self.returns.append(f"The call changes {name} to {self._add_outputs(pattern, f'{name}.after')}.")

    def _add_outputs(
        self, pattern: pat.Pattern, name: str, tag: int = -1, option: int = 0, listed: bool = False
    ) -> str:
        """Add an output for each leaf and tag, and describe the value in terms of them."""
        if isinstance(pattern, (pat.Leaf, pat.Choice)):
            place, is_leaf = len(self.outputs), isinstance(pattern, pat.Leaf)
            result = pattern.index if isinstance(pattern, pat.Leaf) else pattern.tag
            self.outputs.append(Output(name if is_leaf else f"{name}.form", result, tag, option))
            shown = f"outputs[{place}]{'[i]' * listed}"
            forms = [
                f"{number}: {self._add_outputs(form, name, *((tag, option) if listed else (place, number)), listed)}"
                for number, form in enumerate(pat.children(pattern))
            ]
            return shown if is_leaf else f"<by {shown}, {'; '.join(forms)}>"
        if isinstance(pattern, pat.Repeated):
            return f"[{self._add_outputs(pattern.item, name, tag, option, True)} for each i]"
        if isinstance(pattern, pat.Object):
            parts = []
            for key, part in _fields(pattern):
                shown = self._add_outputs(part, f"{name}.{key}", tag, option, listed)
                parts.append(shown if isinstance(key, int) else f"{key}={shown}")
            return f"{pattern.cls.name}({', '.join(parts)})"
        return reprlib.repr(pat.build(pattern, ()))

    def summary(self) -> str:
        """For the comment that opens the header."""
        lines = ["Inputs:"]
        lines += [
            f"  {at}  {self.names[at]}: {self._show(self.types[at], True)}" for at in range(self.signature.arguments)
        ]
        fixed = [p for p in self.signature.parameters if isinstance(p.pattern, pat.Const)]
        lines += [f"  {p.name} is fixed at {reprlib.repr(pat.build(p.pattern, ()))}" for p in fixed]
        lines.append("Outputs:")
        lines += [
            f"  {at}  {o.name}: {self._show(self.result_types[o.result], False)}" for at, o in enumerate(self.outputs)
        ]
        return comment([*lines, *self.returns])

    def _show(self, type_: Type, is_input: bool) -> str:
        if isinstance(type_, ListType):
            return f"list of {self._show(type_.item, is_input)}"
        if isinstance(type_, ScalarType):
            return f"{NUMBERS[type_.kind]}[] (a Python {type_.kind.__name__})"

        def size(dim: Any) -> str:
            return (
                str(dim) if isinstance(dim, int) else f"n{self._symbol(dim)}" if is_input and dim is not None else "_"
            )

        return f"{type_.dtype}[{', '.join(map(size, type_.shape))}]"

    def _symbol(self, key: Any) -> int:
        return self.symbols.setdefault(key, len(self.symbols))

    def _limits(self, place: int) -> Iterator[tuple[int, int, int]]:
        """The lists that hold the fields of one list of tuples have one length."""
        parts = (part for parameter in self.signature.parameters for part in pat.walk(parameter.pattern))
        whole = next((part for part in parts if isinstance(part, pat.Repeated) and place in pat.leaves(part)), None)
        for level in range(_element(self.types[place])[2]):
            yield 0, _LARGEST, self._symbol(tuple(pat.leaves(whole))) if whole and not level else -1
        # An int in the state may be undefined, which a word cannot say; and only the program itself sets it.
        unchecked = place >= self.signature.arguments and not _element(self.types[place])[1]
        for dim in dims(self.types[place]):
            if dim is None or unchecked:
                yield _SMALLEST, _LARGEST, -1
            elif isinstance(dim, int):
                yield dim, dim, -1
            else:
                low = sizes.lower(dim)
                yield int(low) if math.isfinite(low) else _SMALLEST, _LARGEST, self._symbol(dim)

    def tables(
        self, constants: Sequence[np.ndarray], state: Sequence[Any], needed: Sequence[int], weights: Weights
    ) -> str:
        """The C that describes all this. The constants and the state are added to the weights."""
        offsets, count = [weights.add(array) for array in constants], self.signature.arguments
        parameters = []
        for place, (name, type_) in enumerate(zip(self.names, self.types, strict=True)):
            value = None if place < count else state[place - count]
            if place >= count and place in needed:
                value = filled(value, type_, _least_zeros)
            port, first = (name, *_element(type_)), _stored(value, type_, weights)
            parameters.append((port, list(self._limits(place)), self.carried.get(place, -1), first))
        outputs = [((o.name, *_element(self.result_types[o.result])), o.result, o.tag, o.option) for o in self.outputs]
        counts = len(self.types), len(self.result_types), len(self.symbols), len(offsets)
        return description(parameters, outputs, counts, offsets, (weights.size, weights.heading, weights.checksum))


def _least_zeros(type_: TensorType) -> np.ndarray:
    return np.zeros([int(max(sizes.lower(dim or 0), 0)) for dim in type_.shape])


def _stored(value: Any, type_: Any, weights: Weights) -> Any:
    if value is None or isinstance(type_, ListType):
        return value and [_stored(item, type_.item, weights) for item in value]
    array = np.asarray(value, (dtype := _element(type_)[0]).numpy)
    return Stored(dtype, array.shape, weights.add(array))
