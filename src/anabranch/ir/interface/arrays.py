"""Between PyTorch tensors and NumPy arrays, sharing memory where both can address it.

An array for bfloat16 holds its bits. What is of the wanted kind already stays as it is, and needs no PyTorch.
"""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from anabranch.ir.constants import optional_torch
from anabranch.ir.dtypes import DType
from anabranch.ir.types import TensorType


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
    torch = optional_torch()
    if not array.flags.aligned or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    if array.flags.writeable:
        tensor = torch.from_numpy(array)
    else:
        with warnings.catch_warnings(action="ignore"):
            tensor = torch.from_numpy(array)
    return (tensor.view(torch.bfloat16) if type_.dtype is DType.bfloat16 else tensor).to(type_.device)
