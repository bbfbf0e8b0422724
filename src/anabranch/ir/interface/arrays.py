"""Between PyTorch tensors and NumPy arrays, sharing memory where both can address it.

An array for bfloat16 holds its bits. What is of the wanted kind already stays as it is, and needs no PyTorch.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anabranch.ir.constants import optional_torch
from anabranch.ir.dtypes import DType
from anabranch.ir.interface.nested import map_typed
from anabranch.ir.types import TensorType, Type


def to_array(tensor: Any) -> np.ndarray:
    if isinstance(tensor, np.ndarray):
        return tensor
    torch = optional_torch()
    tensor = tensor.detach().resolve_neg()
    tensor = tensor if tensor.data_ptr() else tensor.clone()  # A tensor of zeros may have no memory.
    return (tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def to_tensor(array: Any, type_: TensorType) -> Any:
    """The tensor of a read-only array is not read-only itself, so the caller must see to that."""
    if not isinstance(array, np.ndarray):
        return array
    if not array.flags.aligned or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    if array.flags.writeable:
        tensor = from_array(array)
    else:
        with warnings.catch_warnings(action="ignore"):
            tensor = from_array(array)
    return tensor.to(type_.device)


def from_array(array: np.ndarray) -> Any:
    """The tensor on the same memory."""
    torch = optional_torch()
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if holds_bits(array) else tensor


def holds_bits(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype == DType.bfloat16.numpy


def without_bits(array: np.ndarray) -> np.ndarray:
    """What a user of NumPy gets: bfloat16 becomes float32, which holds it exactly."""
    return np.asarray(array.astype(np.uint32) << np.uint32(16)).view(np.float32) if holds_bits(array) else array


def as_bits(array: np.ndarray) -> np.ndarray:
    """Float32 rounded to bfloat16, as PyTorch rounds it. The copy is read-only, since a write to it would be lost."""
    bits = array.view(np.uint32).astype(np.uint64)
    made = np.where(np.isnan(array), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    made.flags.writeable = False
    return made


def as_pairs(z: Any) -> Any:
    """A complex tensor or array as a real one with a last axis of two, over the same memory where that can be."""
    if isinstance(z, np.ndarray):
        return z[..., None].view(z.real.dtype)
    return optional_torch().view_as_real(z.resolve_conj())


def as_complex(pairs: Any) -> Any:
    """The inverse of `as_pairs`."""
    if isinstance(pairs, np.ndarray):
        pairs = pairs if pairs.strides[-1] == pairs.itemsize else pairs.copy()
        return pairs.view(np.result_type(pairs.dtype, np.complex64))[..., 0]
    torch, (*strides, last) = optional_torch(), pairs.stride()
    fits = last == 1 and not any(step % 2 for step in (*strides, pairs.storage_offset()))
    return torch.view_as_complex(pairs if fits else pairs.clone(memory_format=torch.contiguous_format))


def map_complex(change: Callable[[Any], Any], values: Sequence[Any], types: Sequence[Type]) -> list[Any]:
    """The values, with each tensor changed whose type is complex."""
    return [
        map_typed(lambda x, own: change(x) if own.dtype.is_complex else x, value, type_)
        for value, type_ in zip(values, types, strict=True)
    ]
