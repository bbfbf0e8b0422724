"""PyTorch's type promotion: tensors with axes outrank those of rank 0, which outrank Python numbers."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from anabranch.ir import DType, Value, ops
from anabranch.torchlib.arguments import is_tensor, number, require
from anabranch.torchlib.convert import default_float, to_dtype, to_torch_dtype

HALVES = (DType.float16, DType.bfloat16)


def category(dtype: DType) -> int:
    """Its rank in promotion: 0 for bool, 1 for integers, 2 for floats, 3 for complex numbers."""
    return 2 if dtype.is_float else 1 if dtype.is_integer else 3 if dtype.is_complex else 0


@functools.cache
def promote_types(a: DType, b: DType) -> DType:
    return to_dtype(torch.promote_types(to_torch_dtype(a), to_torch_dtype(b)))


def dtype_of_number(x: Any) -> DType:
    if isinstance(x, complex):
        return promote_types(default_float(), DType.complex64)
    kind = ops.kind_of(number(x))
    return default_float() if kind is float else DType.int64 if kind is int else DType.bool


def result_type(*operands: Any) -> DType:
    tiers: list[DType | None] = [None, None, None]
    for x in operands:
        tier, dtype = (0 if x.rank else 1, x.dtype) if is_tensor(x) else (2, dtype_of_number(x))
        before = tiers[tier]
        tiers[tier] = dtype if before is None or before is dtype else promote_types(before, dtype)
    present = [dtype for dtype in tiers if dtype is not None]
    highest, first_inexact = max(present, key=category), next((each for each in present if category(each) > 1), None)
    # A complex number takes the width of the floats that outrank it.
    return ops.COMPLEX_OF.get(first_inexact or highest, highest) if highest.is_complex else highest


def float_type(dtype: DType) -> DType:
    return dtype if category(dtype) > 1 else default_float()


def working_type(dtype: DType) -> DType:
    return DType.float32 if dtype in HALVES else dtype


def device_of(*operands: Any) -> str:
    """A CPU tensor of rank 0 may meet tensors of any device."""
    found = "cpu"
    for x in operands:
        if is_tensor(x) and x.device != "cpu":
            found = x.device
    for x in operands if found != "cpu" else ():
        if is_tensor(x):
            fits = x.device == found or (x.device == "cpu" and not x.rank)
            require(fits, f"Expected all tensors to be on the same device, but found {found} and {x.device}")
    return found


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else ops.cast(x, dtype=dtype)


def as_tensor(x: Any, dtype: DType, device: str) -> Value:
    if isinstance(x, complex) and dtype.is_complex:
        return ops.complex_(*(as_tensor(part, ops.REAL_OF[dtype], device) for part in (x.real, x.imag)))
    if not is_tensor(x):
        return ops.full(number(x), dtype=dtype, device=device)
    return cast(x if x.device == device else ops.to_device(x, device=device), dtype)


def promoted(*operands: Any, dtype: DType | None = None) -> list[Value]:
    dtype, device = dtype or result_type(*operands), device_of(*operands)
    return [as_tensor(x, dtype, device) for x in operands]


def checked(value: Any, dtype: DType, count: Any = 0) -> Any:
    """A number to fill a tensor with. Unlike arithmetic, filling refuses one that the dtype cannot hold.

    A `count` of one element is the exception: in half precision it gets an infinity.
    """
    value, message = number(value), f"value cannot be converted to type {dtype} without overflow"
    kind = ops.kind_of(value)
    if dtype.is_integer and kind is not bool and (dtype is not DType.int64 or kind is float):
        limits = torch.iinfo(to_torch_dtype(dtype))
        lowest = -limits.max if limits.min == 0 and kind is int else limits.min
        require((value >= lowest) & (value <= limits.max), message)
    elif dtype.is_float and dtype is not DType.float64 and (kind is float or dtype is DType.float16):
        size = abs(ops.apply("float", value))
        fits = ops.apply("not", (size > torch.finfo(to_torch_dtype(dtype)).max) & (size < math.inf))
        require(fits if dtype is DType.float32 or fits is True else fits | ops.apply("eq", count, 1), message)
    return value


def as_filling(value: Any, dtype: DType, device: str, count: Any = 0) -> Value:
    """What to fill a tensor with, as a tensor. A number must fit the dtype; a tensor is cast."""
    return as_tensor(value if is_tensor(value) or dtype.is_complex else checked(value, dtype, count), dtype, device)
