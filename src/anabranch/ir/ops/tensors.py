"""Operations that make tensors, and that cross between tensors and Python numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from anabranch.ir import sizes
from anabranch.ir.dtypes import DType
from anabranch.ir.op import Checks, expect, primitive
from anabranch.ir.types import BOOL, FLOAT, INT, ScalarType, TensorType, Type, erase


def ints(operands: Sequence[Type]) -> list[Any]:
    """What is known of some int operands."""
    expect(all(isinstance(x, ScalarType) and x.kind is int for x in operands), "{} are not ints", operands)
    return [operand.value for operand in operands if isinstance(operand, ScalarType)]


def shape_from(c: Checks, operands: Sequence[Type]) -> tuple[Any, ...]:
    shape = tuple(ints(operands))
    for dim in shape:
        c.require(sizes.at_most(0, dim), f"a tensor cannot have the negative size {dim}")
    return shape


def check_axes(x: TensorType, *axes: int) -> None:
    valid = all(type(axis) is int and 0 <= axis < x.rank for axis in axes)
    expect(valid and len(set(axes)) == len(axes), "{} are not distinct axes of {}", axes, x)


@primitive()
def constant(c: Checks, *, value: np.ndarray, dtype: DType, device: str) -> Type:
    """A tensor with fixed contents, such as a weight. Nobody writes to the array."""
    expect(isinstance(value, np.ndarray) and value.dtype == dtype.numpy, "not an array of {}", dtype)
    return TensorType(dtype, value.shape, device)


@primitive()
def undefined(c: Checks, *, type: Type) -> Type:
    """The filling of a slot that this path does not use.

    It may pass through regions, calls, lists, `store` and results. No other operation ever runs on it.
    """
    return type


@primitive()
def full(c: Checks, value: ScalarType, *shape: Type, dtype: DType, device: str) -> Type:
    """A tensor filled with a number, converted as `cast` converts."""
    expect(isinstance(value, ScalarType), "the filling is a Python number")
    return TensorType(dtype, shape_from(c, shape), device)


@primitive()
def iota(c: Checks, count: Type, *, device: str) -> Type:
    """0, 1, ... as int64."""
    return TensorType(DType.int64, shape_from(c, [count]), device)


@primitive()
def size(c: Checks, x: TensorType, *, axis: int) -> Type:
    check_axes(x, axis)
    return ScalarType(int, x.shape[axis])


@primitive()
def item(c: Checks, x: TensorType) -> Type:
    """The Python number in a tensor of rank 0. No gradient passes."""
    expect(x.rank == 0 and not x.dtype.is_complex, "no item of {}", x)
    return FLOAT if x.dtype.is_float else INT if x.dtype.is_integer else BOOL


@primitive()
def to_device(c: Checks, x: TensorType, *, device: str) -> Type:
    return TensorType(x.dtype, x.shape, device)


@primitive(effect=True)
def random(c: Checks, a: Type, b: Type, *shape: Type, kind: str, dtype: DType, device: str) -> Type:
    """Independent draws. The torch executor makes them as `torch.empty(shape).uniform_(a, b)` and its kin do.

    Kinds, with float parameters: "uniform" in [a, b); "normal" of mean a and deviation b; "exponential" of rate a;
    "bernoulli" of chance a. With int parameters: "integer" in [a, b); "permutation" of rank 1, which reads neither.
    "serial_normal" is "normal" as PyTorch draws it for a tensor that is not contiguous.
    """
    whole = kind in ("integer", "permutation")
    real = kind in ("uniform", "normal", "serial_normal", "exponential", "bernoulli")
    expect(whole or real, "no distribution {!r}", kind)
    expect(erase(a) == erase(b) == (INT if whole else FLOAT), "wrong parameters for {}", kind)
    expect(kind != "permutation" or len(shape) == 1, "a permutation has rank 1")
    c.require(None, "the parameters are outside the distribution's range")
    return TensorType(dtype, shape_from(c, shape), device)


@primitive(effect=True)
def bernoulli(c: Checks, chance: TensorType) -> Type:
    """`torch.bernoulli`: 1 or 0 in the dtype of `chance`."""
    expect(chance.dtype.is_float, "chances are floats")
    c.require(None, "a chance is outside [0, 1]")
    return chance
