"""Products of matrices and vectors."""

from __future__ import annotations

import functools
from typing import Any

from anabranch.errors import CaptureError
from anabranch.ir import DType, Value, ops, structure
from anabranch.torchlib import blocks as b
from anabranch.torchlib import private
from anabranch.torchlib.arguments import (
    alike,
    axis_of,
    integer,
    is_tensor,
    items,
    number,
    require,
    same,
    same_shape,
    surely,
)
from anabranch.torchlib.blocks import where
from anabranch.torchlib.context import only
from anabranch.torchlib.families import pointwise, views
from anabranch.torchlib.promotion import HALVES, cast, promoted
from anabranch.torchlib.registry import define


@define("matmul linalg.matmul Tensor.__matmul__")
def matmul(x: Value, other: Value) -> Value:
    require(x.rank > 0 and other.rank > 0, "both arguments to matmul need to be at least 1D")
    alike(x, other)
    left, right = b.with_rank(x, 2), other if other.rank > 1 else b.unsqueeze(other, 1)
    result = ops.matmul(left, right)
    if x.rank > 1 and other.rank > 1:
        return result
    *batch, rows, columns = result.shape
    return b.reshape(result, [*batch, *[rows] * (x.rank > 1), *[columns] * (other.rank > 1)])


define("Tensor.__rmatmul__")(lambda x, other: matmul(other, x))


def _product(x: Value, other: Value, *ranks: int) -> Value:
    require((x.rank, other.rank) == ranks, f"expected tensors of {ranks[0]} and {ranks[1]} dimensions")
    if x.rank == 3:
        require(same(x.size(0), other.size(0)), "the batches of a batched product must be of one size")
    return matmul(x, other)


define("mm")(lambda x, mat2: _product(x, mat2, 2, 2))
define("bmm")(lambda x, mat2: _product(x, mat2, 3, 3))
define("mv")(lambda x, vec: _product(x, vec, 2, 1))


@define("dot vdot")
def dot(x: Value, tensor: Any = None, *, other: Any = None) -> Value:
    y = other if tensor is None else tensor
    require(x.rank == y.rank == 1, f"1D tensors expected, but got {x.rank}D and {y.rank}D tensors")
    only(alike(x, y) is not DType.bool)
    require(same(x.size(0), y.size(0)), "inconsistent tensor size: expected the same number of elements")
    return matmul(x, y) if x.dtype in HALVES else b.fold(x * y, "sum")


@define("outer ger")
def outer(x: Value, vec2: Value) -> Value:
    require(x.rank == vec2.rank == 1, "outer: Expected 1-D arguments")
    return pointwise.mul(b.unsqueeze(x, 1), vec2)


def _accumulate(x: Value, product: Value, beta: Any, alpha: Any) -> Value:
    """`beta * x + alpha * product`. A `beta` of zero ignores even a NaN in `x`."""
    only(alike(x, product) is not DType.bool)
    beta, alpha = number(beta), number(alpha)
    x = x if x.type.shape == product.type.shape[product.rank - x.rank :] else ops.expand(x, *product.shape)
    product = product if surely(same(alpha, 1)) else product * alpha
    return product + (x if surely(same(beta, 1)) else where(same(beta, 0), 0, x * beta))


@define("addmm")
def addmm(x: Value, mat1: Value, mat2: Value, *, beta: Any = 1, alpha: Any = 1) -> Value:
    product = _product(mat1, mat2, 2, 2)
    is_plain = all(surely(same(number(factor), 1)) for factor in (alpha, beta))
    if not is_plain and alike(x, product).is_half and x.device == "cpu":  # Eager scales and adds before it rounds.
        return cast(addmm(*(cast(each, DType.float32) for each in (x, mat1, mat2)), beta=beta, alpha=alpha), x.dtype)
    if is_plain and alike(x, product).is_half and x.type.shape == mat2.type.shape[1:]:
        return ops.linear(mat1, b.swap(mat2), x)  # It rounds only once.
    return _accumulate(x, product, beta, alpha)


@define("addmv")
def addmv(x: Value, mat: Value, vec: Value, *, beta: Any = 1, alpha: Any = 1) -> Value:
    product = _product(mat, vec, 2, 1)
    is_plain = (b.numel(mat) > 0) | same(number(beta), 0) | same_shape(x.shape, product.shape)
    require(is_plain, "for an empty matrix, addmv does not broadcast its first operand; expand it", kind=CaptureError)
    return _accumulate(x, product, beta, alpha)


@define("addr", widen=True)
def addr(x: Value, vec1: Value, vec2: Value, *, beta: Any = 1, alpha: Any = 1) -> Value:
    only(x.dtype.is_float)
    x, product = promoted(b.with_axis(x), outer(vec1, vec2))
    return _accumulate(x, product, beta, alpha)


@define("baddbmm")
def baddbmm(x: Value, batch1: Value, batch2: Value, *, beta: Any = 1, alpha: Any = 1) -> Value:
    return _accumulate(x, _product(batch1, batch2, 3, 3), beta, alpha)


@define("addbmm")
def addbmm(x: Value, batch1: Value, batch2: Value, *, beta: Any = 1, alpha: Any = 1) -> Value:
    return _accumulate(x, b.fold(_product(batch1, batch2, 3, 3), "sum", [0]), beta, alpha)


@define(f"torch.{private.GROUPED_PRODUCT}")
def grouped_mm(x: Value, mat2: Value, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Value:
    """Each run of rows times its own matrix, as in a mixture of experts. A GPU has one kernel for it."""
    only(x.device == "cpu" and (x.rank, mat2.rank) == (2, 3) and bias is None and out_dtype is None)
    only(is_tensor(offs) and offs.rank == 1 and offs.dtype is DType.int32 and x.dtype in (DType.float32, *HALVES))
    alike(x, mat2)
    require(same(x.size(1), mat2.size(1)), "contraction dimension of mat_a and mat_b must match")
    require(same(offs.size(0), mat2.size(0)), "matrix batch sizes have to match")

    def step(group: Value, start: Value, products: Value) -> list[Any]:
        end = b.minimum(ops.item(cast(b.select(offs, 0, group), DType.int64)), x.size(0))
        require(end >= start, "the offsets of the groups must not fall", kind=CaptureError)
        product = ops.matmul(b.narrow(x, 0, start, end - start), b.select(mat2, 0, group))
        return [end, ops.list_append(products, product)]

    empty = ops.list_new(item=x.type.with_shape([None, mat2.type.shape[2]]))
    end, products = structure.count_up(offs.size(0), [0, empty], step)
    rest = b.filled(x, 0, [x.size(0) - end, mat2.size(2)])  # Eager leaves these rows unset.
    return b.reshape(ops.list_cat(ops.list_append(products, rest), axis=0), [x.size(0), mat2.size(2)])


@define("nn.linear")
def linear(x: Value, weight: Value, bias: Any = None) -> Value:
    only(alike(x, weight, bias) is not DType.bool and x.rank and weight.rank in (1, 2))
    if weight.rank == 2 and bias is None:
        return ops.linear(x, weight)
    if weight.rank == 2 and bias.rank == 1 and bias.type.shape[0] != 1:
        return ops.linear(x, weight, bias)
    result = matmul(x, views.t(weight))
    return result if bias is None else result + b.expand(bias, result.shape)


@define("kron")
def kron(x: Value, other: Value) -> Value:
    rank = max(x.rank, other.rank)
    x, other = b.with_rank(x, rank), b.with_rank(other, rank)
    product = pointwise.mul(b.unsqueeze(x, *range(1, 2 * rank, 2)), b.unsqueeze(other, *range(0, 2 * rank, 2)))
    return b.reshape(product, [first * second for first, second in zip(x.shape, other.shape, strict=True)])


@define("linalg.cross", widen=True)
def linalg_cross(x: Value, other: Value, *, dim: Any = -1) -> Value:
    only(x.rank == other.rank > 0 and alike(x, other) is not DType.bool)
    axis = axis_of(dim, x.rank)
    require(
        same(x.size(axis), 3) & same(other.size(axis), 3), f"linalg.cross: inputs dimension {axis} must have length 3"
    )
    first, second = ([b.select(each, axis, at) for at in range(3)] for each in (x, other))
    return b.stack([first[at - 2] * second[at - 1] - first[at - 1] * second[at - 2] for at in range(3)], axis)


@define("cross", widen=True)
def cross(x: Value, other: Value, dim: Any = None) -> Value:
    if dim is None:
        dim = next((axis for axis in range(x.rank) if same(x.size(axis), 3)), None)
        require(dim is not None, "no dimension of size 3 in input")
    return linalg_cross(x, other, dim=dim)


@define("linalg.multi_dot")
def multi_dot(tensors: Any) -> Value:
    first, *middle, last = items(tensors)
    only(first.rank in (1, 2) and last.rank in (1, 2) and all(x.rank == 2 for x in middle))
    return functools.reduce(matmul, [*middle, last], first)


@define("torch.vander")
def vander(x: Value, N: Any = None, increasing: Any = False) -> Value:
    only(x.rank == 1)
    powers = linalg_vander(x, N=x.size(0) if N is None else N, least=0)
    return powers if increasing else ops.flip(powers, axes=(1,))


@define("linalg.vander")
def linalg_vander(x: Value, *, N: Any = None, least: int = 2) -> Value:
    only(x.dtype is not DType.bool)
    x = cast(b.with_axis(x), x.dtype if x.dtype.is_float else DType.int64)
    count = x.size(-1) if N is None else integer(N)
    require(count >= least, f"N must be at least {least}.")
    return ops.scan(where(ops.iota(count, device=x.device).eq(0), 1, b.unsqueeze(x, x.rank)), fn="prod", axis=x.rank)
