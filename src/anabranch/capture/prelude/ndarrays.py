"""NumPy's views, copies and reductions over tensors, with NumPy's classes of errors.

Each public function takes tensors for the arrays. It gives a tensor, or None for a call that is left to NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import replaces


def _ints(given: tuple[Any, ...]) -> list[int]:
    return [int(size) for size in (given[0] if len(given) == 1 and isinstance(given[0], (tuple, list)) else given)]


def _unravelled(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple([position // math.prod(shape[axis + 1 :]) % shape[axis] for axis in range(len(shape))])


@replaces(np.ndindex)
def _ndindex(*given: Any) -> Iterator[tuple[int, ...]]:
    shape = tuple(_ints(given))
    if min([0, *shape]) < 0:
        raise ValueError("negative dimensions are not allowed")
    return (_unravelled(position, shape) for position in range(math.prod(shape)))


@replaces(np.ndenumerate)
def _ndenumerate(arr: Any) -> Iterator[Any]:
    array = np.asarray(arr)
    return ((index, array[index]) for index in _ndindex(array.shape))


class Flat:
    """`array.flat`. This one takes the array itself."""

    def __init__(self, base: Any) -> None:
        self.base, self.index = base, 0

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Flat:
        return self

    def __next__(self) -> Any:
        if self.index >= self.base.size:
            raise StopIteration
        self.index += 1
        return self.base[_unravelled(self.index - 1, self.base.shape)]

    def _place(self, key: Any) -> tuple[int, ...]:
        if not -self.base.size <= key < self.base.size:
            raise IndexError(f"index {key} is out of bounds for size {self.base.size}")
        return _unravelled(int(key) % self.base.size, self.base.shape)

    def __getitem__(self, key: Any) -> Any:
        self.index = 0
        return self.base[self._place(key)] if _is_int(key) else self.base.flatten()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if not _is_int(key):
            intrinsics.refuse("`flat` of a NumPy array is written with an index that is no int")
        self.index, self.base[self._place(key)] = 0, value

    def __eq__(self, other: Any) -> Any:
        return self.base.flatten() == other


def _is_int(key: Any) -> bool:
    return type(key) is int or isinstance(key, np.integer)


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
