"""Moves between PyTorch tensors and NumPy arrays, sharing memory where both can address it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from anabranch.errors import InputError
from anabranch.ir import DType, ListType, TensorType, Type
from anabranch.ir.constants import optional_torch

Flavour = Callable[[Any, TensorType], Any]  # Converts one tensor or array.


def map_tensors(change: Flavour, value: Any, type_: Type) -> Any:
    """Change each tensor of a graph value."""
    if value is None:
        return None
    if isinstance(type_, ListType):
        return [map_tensors(change, item, type_.item) for item in value]
    if not isinstance(type_, TensorType):
        return value
    return None if isinstance(value, (int, float)) else change(value, type_)  # Native code's undefined 0-d tensor.


def tensors(value: Any) -> Iterator[Any]:
    """The tensors and arrays of a graph value."""
    if isinstance(value, list):
        for item in value:
            yield from tensors(item)
    elif value is not None and not isinstance(value, (int, float)):
        yield value


def to_array(tensor: Any, type_: TensorType) -> np.ndarray:
    """The elements of a tensor, or the bits where they are bfloat16."""
    if isinstance(tensor, np.ndarray):
        return tensor
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if type_.dtype is DType.bfloat16:
        return tensor.view(optional_torch().int16).numpy().view(np.uint16)
    return tensor.numpy()


def to_tensor(array: Any, type_: TensorType) -> Any:
    """The inverse of `to_array`. An array that PyTorch cannot address is copied."""
    if not isinstance(array, np.ndarray):
        return array
    torch = optional_torch()
    if not array.flags.writeable or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    if type_.dtype is DType.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(type_.device)
    return torch.from_numpy(array).to(type_.device)


def to_result_array(tensor: Any, type_: TensorType) -> np.ndarray:
    if type_.dtype is DType.bfloat16:
        raise InputError("this program returns bfloat16, which NumPy lacks\nhint: pass tensors")
    return to_array(tensor, type_)


def filled_copy(value: Any, type_: Type) -> Any:
    """A copy of a graph value that holds arrays, with zeros where it is undefined."""
    if isinstance(type_, ListType):
        return [filled_copy(item, type_.item) for item in value or ()]
    if isinstance(type_, TensorType):
        shape = [dim if isinstance(dim, int) else 0 for dim in type_.shape]
        return np.zeros(shape, type_.dtype.numpy) if value is None else value.copy()
    return type_.kind() if value is None else value


def holds_tensors(type_: Type) -> bool:
    return holds_tensors(type_.item) if isinstance(type_, ListType) else isinstance(type_, TensorType)
