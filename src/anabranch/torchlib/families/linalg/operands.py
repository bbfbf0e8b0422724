"""What all of linear algebra demands of its operands, how it reports a bad matrix, and how it lays out results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from anabranch.ir import DType, Value, ops, structure
from anabranch.torchlib import blocks as b
from anabranch.torchlib import strides
from anabranch.torchlib.arguments import Number, alike, require, same, same_shape
from anabranch.torchlib.context import only

RESULTS: Any = torch.return_types
LinAlgError: type[Exception] = torch.linalg.LinAlgError


def matrices(x: Value, *others: Value) -> Value:
    only(alike(x, *others) in (DType.float32, DType.float64) and all(other.device == x.device for other in others))
    require(x.rank >= 2, "linalg: The input tensor must have at least 2 dimensions.")
    return x


def square(x: Value, *others: Value) -> Value:
    """`x`, with one fact for both of its sizes."""
    height, width = matrices(x, *others).shape[-2:]
    message = "linalg: A must be batches of square matrices, but they are ", height, " by ", width, " matrices"
    require(same(height, width), *message)
    size = width if isinstance(width, int) else height
    return b.reshape(x, [*x.shape[:-2], size, size])


def epsilon(x: Value) -> float:
    return torch.finfo(torch.float32 if x.dtype is DType.float32 else torch.float64).eps


def batched(x: Value, leading: Sequence[Number], own: int = 2) -> Value:
    """`x` with these sizes before its last `own` axes."""
    return b.expand(x, [*leading, *x.shape[x.rank - own :]])


def sides(a: Value, x: Value) -> tuple[list[Number], Value]:
    """The leading sizes of a system of equations, and its right-hand sides with those."""
    require(x.rank >= 2, "linalg: The input tensor B must have at least 2 dimensions.")
    require(same(a.size(-2), x.size(-2)), "linalg: Incompatible shapes of A and B: ", a.size(-2), " and ", x.size(-2))
    leading = b.broadcast_shape(a.shape[:-2], x.shape[:-2])
    return leading, batched(b.reshape(x, [*x.shape[:-2], a.size(-2), x.size(-1)]), leading)


def are_vectors(a: Value, x: Value) -> bool:
    """Whether right-hand sides are taken as vectors, which may depend on their sizes."""
    return x.rank == 1 or (x.rank == a.rank - 1 and bool(same_shape(a.shape[:-1], x.shape)))


def require_success(
    status: Value, name: str, cause: Callable[[Value], Sequence[Any]], kind: type[Exception] = LinAlgError
) -> None:
    """Raise for the first matrix whose status is not 0. `cause` gives the end of the message for a status."""
    if not status.rank:
        code = ops.item(status)
        return require(code.eq(0), f"{name}: ", *cause(code), kind=kind)

    def fail() -> list[Any]:
        codes = b.flat(status)
        first = ops.item(ops.arg_reduce(ops.cast(codes.ne(0), dtype=DType.uint8), fn="max", axis=0)[1])
        code = ops.item(b.select(codes, 0, first))
        structure.require(code.eq(0), kind, f"{name}: (Batch element ", first, "): ", *cause(code))
        return []

    if 0 not in status.type.shape:
        structure.branch(ops.item(b.fold(status.ne(0), "any")), fail, list)


def first_zero(values: Value) -> Value:
    """A status: the place from 1 of the first zero along the last axis, or 0."""
    last, beyond = values.rank - 1, values.size(-1) + 1
    places = b.where(values.eq(0), b.positions(values, last) + 1, beyond)
    return b.fold(b.pad(places, {last: (0, 1)}, beyond), "min", [last]) % beyond


def by_columns(x: Value) -> Value:
    """A result whose matrices lie in memory as LAPACK leaves them."""
    return strides.in_order(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


def nothing(x: Value, dtype: DType | None = None) -> Value:
    """What PyTorch gives for a result that was not asked for."""
    return b.filled(x, 0, [0], dtype)
