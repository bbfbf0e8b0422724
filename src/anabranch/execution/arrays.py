"""The few things that a call does to its tensors, for NumPy. `backends.torch.tensors` has the same for PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from anabranch.errors import InputError
from anabranch.ir import TensorType

Tensor = np.ndarray
clone, detached, records_gradients = np.ndarray.copy, np.asarray, bool
permuted = with_axes = np.ndarray.transpose


def strides(x: np.ndarray) -> Sequence[int]:
    if any(stride % x.itemsize and size > 1 for stride, size in zip(x.strides, x.shape, strict=True)):
        raise InputError(
            "the program needs the memory of an array whose strides are not whole elements, as in a field of a packed "
            "record array\nhint: pass a `.copy()` of it"
        )
    return [stride // x.itemsize for stride in x.strides]


def address(x: np.ndarray) -> int:
    return x.__array_interface__["data"][0]


def span(x: np.ndarray) -> tuple[int, int]:
    """The addresses of the first byte, and after the last."""
    reach = [(size - 1) * stride for size, stride in zip(x.shape, x.strides, strict=True)]
    low, high = sum(min(far, 0) for far in reach), sum(max(far, 0) for far in reach) + x.itemsize
    return (address(x) + low, address(x) + high) if x.size else (0, 0)


def is_contiguous(x: np.ndarray) -> bool:
    return x.flags.c_contiguous


def contiguous(x: np.ndarray) -> np.ndarray:
    return x if x.flags.c_contiguous and x.flags.writeable else x.copy()


def zeros(type_: TensorType) -> np.ndarray:
    return np.zeros(type_.shape, type_.dtype.numpy)


def blank(like: np.ndarray, count: int) -> np.ndarray:
    return np.zeros(count, like.dtype)


def laid_out(x: np.ndarray, steps: Sequence[int]) -> np.ndarray:
    """The array with these strides, in new memory unless it has them."""
    if not x.size or (x.flags.writeable and x.strides == tuple(step * x.itemsize for step in steps)):
        return x
    room = 1 + sum((size - 1) * step for size, step in zip(x.shape, steps, strict=True))
    made = view(np.empty(room, x.dtype), 0, x.shape, steps)
    made[...] = x
    return made


def view(x: np.ndarray, offset: int, shape: Sequence[int], steps: Sequence[int]) -> np.ndarray:
    """A view whose offset counts elements from the first of `x`."""
    as_strided = np.lib.stride_tricks.as_strided
    return as_strided(as_strided(x, (2,), (offset * x.itemsize,))[1:], shape, [step * x.itemsize for step in steps])


def needs_gradient(inputs: Sequence[Any]) -> tuple[bool, ...] | None:
    return None


def is_negated(x: np.ndarray) -> bool:
    return False


def check_writable(x: np.ndarray) -> None:
    if not x.flags.writeable:
        raise InputError("the program writes to an array that is read-only")


def without_repeats(x: np.ndarray) -> np.ndarray:
    return x


def shared_base(members: Sequence[np.ndarray], low: int, high: int) -> np.ndarray:
    """The memory between two addresses, which these arrays cover, as a flat array."""
    first = members[0]
    return view(first, (low - address(first)) // first.itemsize, [(high - low) // first.itemsize], [1])
