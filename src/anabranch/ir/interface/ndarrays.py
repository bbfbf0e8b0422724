"""NumPy values at the edge of a graph, which holds each as a tensor over the same memory."""

from __future__ import annotations

import operator
import sys
from typing import Any

import numpy as np

from anabranch.ir.dtypes import DType

BASES: dict[str, type] = {"ndarray": np.ndarray, "generic": np.generic}
_DTYPES = {dtype.numpy for dtype in DType if dtype is not DType.bfloat16}
_ORIGINAL = "anabranch_array"  # The attribute by which an array that comes back is itself again.


def fits(value: Any) -> bool:
    """Whether this is a NumPy array or scalar with a dtype that tensors have."""
    return (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype in _DTYPES


def can_share(value: Any) -> bool:
    """Whether a tensor can stand for it, writes included."""
    if not fits(value) or isinstance(value, np.generic):
        return fits(value)
    has_strides = all(stride >= 0 and stride % value.itemsize == 0 for stride in value.strides)
    return has_strides and value.flags.writeable and value.flags.aligned


def shareable(value: Any) -> Any:
    """With copies of the arrays in it that a tensor cannot stand for, and without the attributes of tuples."""
    if type(value) is dict:
        return {key: shareable(item) for key, item in value.items()}
    if not isinstance(value, (tuple, list)):
        return value.copy() if type(value) is np.ndarray and fits(value) and not can_share(value) else value
    items = list(map(shareable, value))
    if isinstance(value, tuple) and type(value).__dictoffset__:
        return tuple.__new__(type(value), items)
    if all(map(operator.is_, items, value)):
        return value
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def to_tensor(value: Any) -> Any:
    """Over the array's memory if it can be, else a copy."""
    array, torch = np.asarray(value) if can_share(value) else value.copy(), sys.modules["torch"]
    base = array.base
    if type(base) is np.ndarray and base.dtype == array.dtype and base.flags.forc and can_share(base) and array.size:
        # Views of one array become views of one storage, as they must be if one of them is written.
        offset, *steps = (n // array.itemsize for n in (array.ctypes.data - base.ctypes.data, *array.strides))
        tensor = torch.from_numpy(base.ravel("K")).as_strided(array.shape, steps, offset)
    else:
        tensor = torch.from_numpy(array)
    setattr(tensor, _ORIGINAL, value)
    return tensor


def original(tensor: Any) -> Any:
    """The array or scalar that `to_tensor` made this of, or else the tensor itself."""
    return getattr(tensor, _ORIGINAL, tensor)


def from_tensor(tensor: Any, base: type) -> Any:
    """An array or a scalar. A program that runs without PyTorch gives an array for the tensor."""
    array = original(tensor)
    array = np.asarray(array) if isinstance(array, (np.ndarray, np.generic)) else array.numpy(force=True)
    return array if base is np.ndarray else array[()]
