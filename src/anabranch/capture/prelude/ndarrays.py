"""NumPy's views, copies and reductions over tensors, with NumPy's classes of errors.

Each function takes tensors for the arrays. It gives a tensor, or None for a call that is left to NumPy.
"""

from __future__ import annotations

import math
from typing import Any

import torch


def _ints(given: tuple[Any, ...]) -> list[int]:
    return [int(size) for size in (given[0] if len(given) == 1 and isinstance(given[0], (tuple, list)) else given)]


def reshape(x: torch.Tensor, *shape: Any) -> Any:
    if any([torch.is_tensor(size) for size in shape]):  # noqa: C419
        return None
    sizes = _ints(shape)
    product = math.prod(sizes)
    if (product != x.numel()) if product >= 0 else (x.numel() % -product != 0):
        raise ValueError(f"cannot reshape array of size {x.numel()} into the shape that was asked for")
    return x.reshape(sizes)


def ravel(x: torch.Tensor) -> Any:
    return x.contiguous().view(-1)


def flatten(x: torch.Tensor) -> Any:
    return copy(x).view(-1)


def copy(x: torch.Tensor) -> Any:
    return x.clone(memory_format=torch.contiguous_format)


def transpose(x: torch.Tensor, *axes: Any) -> Any:
    order = _ints(axes) if axes and axes[0] is not None else list(range(x.dim()))[::-1]
    return x.permute(order) if len(order) == x.dim() else None


def swapaxes(x: torch.Tensor, axis1: int, axis2: int) -> Any:
    return x.transpose(axis1, axis2)


def expand_dims(x: torch.Tensor, axis: Any) -> Any:
    return x.unsqueeze(axis) if isinstance(axis, int) else None


def squeeze(x: torch.Tensor, axis: Any = None) -> Any:
    if axis is None:
        return x.squeeze()
    if not isinstance(axis, int):
        return None
    if x.size(axis) != 1:
        raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
    return x.squeeze(axis)


def require_broadcast(a: torch.Tensor, b: torch.Tensor) -> None:
    for axis in range(-min(a.dim(), b.dim()), 0):
        if (a.size(axis) != b.size(axis)) & (a.size(axis) != 1) & (b.size(axis) != 1):
            raise ValueError("operands could not be broadcast together")


def assign(target: torch.Tensor, value: torch.Tensor) -> None:
    """The value has no more axes than the target. NumPy reads all of it first, so the two may overlap."""
    for axis in range(-value.dim(), 0):
        if (value.size(axis) != target.size(axis)) & (value.size(axis) != 1):
            raise ValueError("could not broadcast the input array into the shape of the output")
    target.copy_(value.clone())


def reduce(function: Any, dtype: torch.dtype, x: torch.Tensor, axis: Any = None, *, keepdims: bool = False) -> Any:
    if not x.dim() or axis == ():
        return None
    return function(x.to(dtype), tuple(range(x.dim())) if axis is None else axis, keepdims).to(dtype)


def extreme(function: Any, dtype: torch.dtype, x: torch.Tensor, axis: Any = None, *, keepdims: bool = False) -> Any:
    if not x.dim() or not (axis is None or isinstance(axis, int)) or x.dtype is torch.bool:
        return None
    if (x.numel() if axis is None else x.size(axis)) == 0:
        raise ValueError("zero-size array to a reduction operation which has no identity")
    return function(x, keepdim=keepdims) if axis is None else function(x, axis, keepdims)
