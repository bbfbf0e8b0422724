"""Making tensors, and operations on each element."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Expr, Size, affine, apply, expressions, routines
from anabranch.backends.native.lower import tensors
from anabranch.backends.native.lower.context import Lowering, rule
from anabranch.backends.native.lower.tensors import Lazy, Stored, Tensor
from anabranch.ir import OPS, DType, Node
from anabranch.ir.interface.arrays import without_bits


def element_type(dtype: DType) -> loops.Option:
    """How a routine that takes any dtype is told which."""
    letter = "bf" if dtype is DType.bfloat16 else "u" if dtype is DType.bool else dtype.name[0]
    return loops.Option(f"element_{letter}{8 * dtype.itemsize}")


@rule("gelu_slope", *(name for name, op in OPS.items() if op.elementwise and not op.decomposition))
def _elementwise(low: Lowering, node: Node, *operands: Tensor) -> Tensor:
    name, dtype = node.op.name, node.result.dtype
    if name == "cast":
        return tensors.cast(operands[0], dtype)
    last = operands[-1]
    known = tensors.Reader()(last, [expressions.axis("i0").size] * len(last.shape)) if not last.cost else None
    constant = known.detail if known and known.kind == "const" else None
    if name in ("floordiv", "mod", "fmod") and dtype.is_integer and not constant:
        operands = operands[0], low.at_most(last, tensors.CHEAP)
        count = expressions.saturating_product(low.broadcast_shape([x.shape for x in operands]))
        (zero,) = low.fold(tensors.mapped(DType.bool, lambda x: apply("eq", x, 0), operands[1:]), "any")
        low.require(expressions.any_of(apply("not", zero), apply("eq", count, 0)), RuntimeError, "ZeroDivisionError")
    by_bits = name in ("floordiv", "mod") and type(constant) is int and constant.bit_count() == 1
    fast = name in expressions.FAST or by_bits or (name == "pow" and constant in (2, 3))
    made = low.combined(dtype, functools.partial(apply, name), operands, 1 if fast else tensors.SLOW_OPERATION)
    return dataclasses.replace(made, own_cost=0) if tensors.as_affine(made) else made  # An address absorbs it.


@rule("relu")
def _relu(low: Lowering, node: Node, x: Tensor) -> Tensor:
    return tensors.mapped(x.dtype, lambda a: apply("maximum", a, 0), [x])


@rule("silu")
def _silu(low: Lowering, node: Node, x: Tensor) -> Tensor:
    return tensors.mapped(x.dtype, lambda a: apply("mul", a, apply("sigmoid", a)), [x], tensors.SLOW_OPERATION)


@rule("gelu")
def _gelu(low: Lowering, node: Node, x: Tensor) -> Tensor:
    def gelu(a: Expr) -> Expr:
        if node.attrs["approximate"]:
            inner = apply("add", a, apply("mul", apply("pow", a, 3), 0.044715))
            curve = apply("tanh", apply("mul", inner, math.sqrt(2 / math.pi)))
        else:
            curve = apply("erf", apply("mul", a, math.sqrt(0.5)))
        return apply("mul", apply("mul", a, 0.5), apply("add", curve, 1))

    return tensors.mapped(x.dtype, gelu, [x], tensors.SLOW_OPERATION)


@rule("detach", "to_device")
def _same(low: Lowering, node: Node, x: Tensor) -> Tensor:
    return x


@rule("clone")
def _clone(low: Lowering, node: Node, x: Tensor) -> Tensor:
    return x if affine.product(x.shape) == 1 and not x.cost else low.copies(x)[0]


@rule("constant")
def _constant(low: Lowering, node: Node) -> Tensor:
    array, dtype = node.attrs["value"], node.attrs["dtype"]
    if array.size == 1:
        return tensors.filled(expressions.const(without_bits(array).item(), dtype), array.shape)
    buffer = low.buffer(dtype, owned=False)
    buffer.constant = array
    low.add(loops.Assign([(loops.Data(buffer), loops.RunState("constant", len(low.program.constants)))]))
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    if array.flags.c_contiguous or not array.transpose(order).flags.c_contiguous:
        order = list(range(array.ndim))
    low.program.constants.append(np.ascontiguousarray(array.transpose(order)))
    dense = Stored.dense(dtype, low.program.constants[-1].shape, buffer)
    return tensors.permuted(dense, [order.index(axis) for axis in range(array.ndim)])


@rule("full")
def _full(low: Lowering, node: Node, value: Any, *shape: Size) -> Tensor:
    single = low.element(expressions.cast(expressions.as_expr(value), node.attrs["dtype"]))
    return tensors.filled(single, low.shape(node, shape))


@rule("iota")
def _iota(low: Lowering, node: Node, count: Size) -> Tensor:
    return Lazy(DType.int64, low.shape(node, [count]), lambda read, at: expressions.from_size(at[0]))


@rule("size")
def _size(low: Lowering, node: Node, x: Tensor) -> Size:
    return x.shape[node.attrs["axis"]]


@rule("item")
def _item(low: Lowering, node: Node, x: Tensor) -> Any:
    dtype = loops.NUMBERS[node.result.type.kind]
    return low.number(node.result.type, low.element(expressions.cast(low.single(x), dtype)))


def _draw(low: Lowering, made: Stored, kind: str, parameters: Sequence[loops.Operand], message: str) -> Tensor:
    arguments = [loops.RunState("generator"), *parameters, made.pointer, affine.product(made.shape)]
    failed = low.variable(DType.bool)
    draw = loops.Call(routines.random(kind), arguments, failed, allocates=[made.buffer], is_timed=True)
    for call in (loops.Call(routines.SEED), draw):
        call.has_effect = call.is_pinned = True
        low.add(call)
    low.require(apply("not", failed), RuntimeError, message)
    return made


@rule("random")
def _random(low: Lowering, node: Node, a: Any, b: Any, *shape: Size) -> Tensor:
    kind, dtype = node.attrs["kind"], node.attrs["dtype"]
    made, message = low.empty(dtype, low.shape(node, shape)), f"the parameters do not fit the {kind} distribution"
    if kind == "permutation":
        return _draw(low, made, kind, [element_type(dtype)], message)
    if kind == "integer":
        return _draw(low, made, kind, [a, b, element_type(dtype)], message)
    return _draw(low, made, "real", [loops.Option(kind), a, b, element_type(dtype)], message)


@rule("sample")
def _sample(low: Lowering, node: Node, *given: Tensor) -> Tensor:
    for first, second in zip(given[0].shape, given[-1].shape, strict=True):
        low.require_equal(first, second, "the parameters have the sizes {} and {}")
    kind, pointers = loops.Option(node.attrs["kind"]), [low.dense(x).pointer for x in (given[0], given[-1])]
    made = low.empty(given[0].dtype, given[0].shape)
    return _draw(low, made, "sample", [kind, element_type(made.dtype), *pointers], "a Poisson rate is negative")


@rule("bernoulli")
def _bernoulli(low: Lowering, node: Node, chance: Tensor) -> Tensor:
    parameters: list[loops.Operand] = [element_type(chance.dtype), low.dense(chance).pointer]
    made = low.empty(chance.dtype, chance.shape)
    return _draw(low, made, "bernoulli", parameters, "Expected p_in >= 0 && p_in <= 1 to be true")
