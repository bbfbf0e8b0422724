"""Between PyTorch's dtypes, devices and tensors and those of the IR."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from anabranch.ir import DType, TensorType, Value, ops
from anabranch.ir.interface.arrays import to_array
from anabranch.torchlib.context import MODE, Unsupported

_TO_TORCH = {dtype: getattr(torch, dtype.value) for dtype in DType}
_FROM_TORCH: dict[Any, DType] = {real: dtype for dtype, real in _TO_TORCH.items()}
_FROM_TORCH |= {bool: DType.bool, int: DType.int64, float: DType.float64, complex: DType.complex128}


def to_dtype(dtype: Any) -> DType:
    if dtype in _FROM_TORCH:
        return _FROM_TORCH[dtype]
    if isinstance(dtype, torch.dtype):
        raise Unsupported(f"the dtype {dtype} is not supported")
    raise TypeError(f"{dtype!r} is not a dtype")


def to_torch_dtype(dtype: DType) -> torch.dtype:
    return _TO_TORCH[dtype]


def default_float() -> DType:
    return _FROM_TORCH[MODE.get().default_dtype]


def to_device(device: Any) -> str:
    """The name that a tensor made on `device` reports."""
    if device is None:
        device = MODE.get().default_device
    if device == "cpu":
        return "cpu"
    try:
        return str(torch.empty(0, device=device).device)
    except (RuntimeError, AssertionError) as error:
        raise Unsupported(f"the device {device!r} is not available: {error}") from None


def type_of(tensor: torch.Tensor) -> TensorType:
    if torch.nn.parameter.is_lazy(tensor):
        raise Unsupported("a lazy module has not made its parameters yet; call it once before compiling it")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise Unsupported("only dense tensors are supported, and this one is sparse or nested")
    return TensorType(to_dtype(tensor.dtype), tuple(tensor.shape), str(tensor.device))


def constant(tensor: torch.Tensor) -> Value:
    """A snapshot of the tensor, as a node whose axes lie in the same order."""
    type_ = type_of(tensor)
    order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis])
    if not tensor.is_contiguous() and tensor.permute(order).is_contiguous():
        return ops.permute(constant(tensor.permute(order)), dims=tuple(map(order.index, range(tensor.dim()))))
    return ops.constant(value=np.array(to_array(tensor), order="C"), dtype=type_.dtype, device=type_.device)
