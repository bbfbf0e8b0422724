"""The forms in which a program holds and gives its tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anabranch.ir import DType, ListType, TensorType, Type
from anabranch.ir.interface import arrays
from anabranch.ir.interface.nested import map_typed

Flavour = Callable[[Any, TensorType], Any]  # Converts one tensor or array.


def to_array(tensor: Any, type_: TensorType) -> np.ndarray:
    return arrays.to_array(tensor)


def to_tensor(array: Any, type_: TensorType) -> Any:
    """The caller may write to the tensor, so a read-only array is copied."""
    return arrays.to_tensor(
        array.copy() if isinstance(array, np.ndarray) and not array.flags.writeable else array, type_
    )


def to_result_array(tensor: Any, type_: TensorType) -> np.ndarray:
    return arrays.without_bits(arrays.to_array(tensor))


def convert(flavour: Flavour, values: Sequence[Any], types: Sequence[Type]) -> list[Any]:
    """Convert flat values. What was one object stays one."""
    made: dict[int, Any] = {}

    def once(tensor: Any, type_: TensorType) -> Any:
        if id(tensor) not in made:
            made[id(tensor)] = flavour(tensor, type_)
        return made[id(tensor)]

    return [map_typed(once, value, type_) for value, type_ in zip(values, types, strict=True)]


def filled_copy(value: Any, type_: Type) -> Any:
    """A copy of a graph value that holds arrays, with zeros where it is undefined."""
    if isinstance(type_, ListType):
        return [filled_copy(item, type_.item) for item in value or ()]
    if isinstance(type_, TensorType):
        shape = [dim if isinstance(dim, int) else 0 for dim in type_.shape]
        return np.zeros(shape, type_.dtype.numpy) if value is None else value.copy()
    return type_.kind() if value is None else value


def holds_bfloat16(type_: Type) -> bool:
    if isinstance(type_, ListType):
        return holds_bfloat16(type_.item)
    return isinstance(type_, TensorType) and type_.dtype is DType.bfloat16


def holds_tensors(type_: Type) -> bool:
    return holds_tensors(type_.item) if isinstance(type_, ListType) else isinstance(type_, TensorType)
