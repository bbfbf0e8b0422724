"""Making tensors, and operations on each element."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from anabranch.backends.native import expressions, poly, tensors
from anabranch.backends.native.assembler import checked_product
from anabranch.backends.native.ctext import NAMES, NUMBERS
from anabranch.backends.native.expressions import Expr, apply
from anabranch.backends.native.lowering import Lowering, rule
from anabranch.backends.native.poly import Size
from anabranch.backends.native.tensors import Lazy, Stored, Tensor
from anabranch.ir import OPS, DType, Node


def element_code(dtype: DType) -> str:
    return f"AB_ELEMENT_{'U8' if dtype is DType.bool else NAMES[dtype].upper()}"


@rule(*(name for name, op in OPS.items() if op.elementwise and not op.decomposition))
def _elementwise(low: Lowering, node: Node, *operands: Tensor) -> Tensor:
    name, dtype = node.op.name, node.result.dtype
    if name == "cast":
        return tensors.mapped(dtype, lambda x: expressions.cast(x, dtype), operands)
    last = operands[-1]
    known = tensors.Reader()(last, [poly.variable("i0")] * len(last.shape)) if not last.cost else None
    constant = known.detail if known and known.kind == "const" else None
    if name in ("floordiv", "mod", "fmod") and dtype.is_integer and not constant:
        operands = operands[0], low.at_most(last, tensors.CHEAP)
        count = checked_product(low.broadcast_shape([x.shape for x in operands]))
        (zero,) = low.fold(tensors.mapped(DType.bool, lambda x: apply("eq", x, 0), operands[1:]), "any")
        low.require(f"!{low.element(zero)} || !{count}", RuntimeError, "ZeroDivisionError")
    by_bits = name in ("floordiv", "mod") and type(constant) is int and constant.bit_count() == 1
    fast = name in expressions.FAST or by_bits or (name == "pow" and constant in (2, 3))
    return low.combined(dtype, functools.partial(apply, name), operands, 1 if fast else tensors.SLOW_OPERATION)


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
    return x if poly.product(x.shape) == 1 and not x.cost else low.copies(x)[0]


@rule("constant")
def _constant(low: Lowering, node: Node) -> Tensor:
    array, dtype = node.attrs["value"], node.attrs["dtype"]
    if array.size == 1:
        return tensors.filled(expressions.const(array.item(), dtype), array.shape)
    buffer = low.buffer(dtype, owned=False)
    buffer.constant = array
    low.code(f"{buffer.data} = cx->run->constants[{len(low.constants)}];")
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    if array.flags.c_contiguous or not array.transpose(order).flags.c_contiguous:
        order = list(range(array.ndim))
    low.constants.append(np.ascontiguousarray(array.transpose(order)))
    dense = Stored.dense(dtype, low.constants[-1].shape, buffer)
    return tensors.permuted(dense, [order.index(axis) for axis in range(array.ndim)])


@rule("full")
def _full(low: Lowering, node: Node, value: Any, *shape: Size) -> Tensor:
    number = value if isinstance(value, Expr) else expressions.from_size(value)
    single = low.single(tensors.filled(expressions.cast(number, node.attrs["dtype"])))
    return tensors.filled(single, low.shape(node, shape))


@rule("iota")
def _iota(low: Lowering, node: Node, count: Size) -> Tensor:
    return Lazy(DType.int64, low.shape(node, [count]), lambda read, at: expressions.from_size(at[0]))


@rule("size")
def _size(low: Lowering, node: Node, x: Tensor) -> Size:
    return x.shape[node.attrs["axis"]]


@rule("item")
def _item(low: Lowering, node: Node, x: Tensor) -> Any:
    dtype = NUMBERS[node.result.type.kind]
    return low.number(node.result.type, low.single(tensors.filled(expressions.cast(low.single(x), dtype))))


def _draw(low: Lowering, made: Stored, call: str, message: str) -> Tensor:
    count = poly.text(poly.product(made.shape))
    low.code(
        "if (ab_seed(cx)) goto fail;",
        f'if ({call}, {made.buffer.data}, {count})) {{ ab_raise(cx, AB_RUNTIME_ERROR, "{message}"); goto fail; }}',
        allocates=[made.buffer],
        effect=True,
        pinned=True,
        timed=True,
    )
    return made


_GENERATOR = "(ab_generator *)cx->run->generator"


@rule("random")
def _random(low: Lowering, node: Node, a: Any, b: Any, *shape: Size) -> Tensor:
    kind, dtype = node.attrs["kind"], node.attrs["dtype"]
    if kind == "permutation":
        call = f"ab_random_permutation({_GENERATOR}"
    elif kind == "integer":
        call = f"ab_random_integer({_GENERATOR}, {poly.text(a)}, {poly.text(b)}"
    else:
        call = f"ab_random_real({_GENERATOR}, AB_{kind.upper()}, {low.element(a)}, {low.element(b)}"
    made = low.empty(dtype, low.shape(node, shape))
    return _draw(low, made, f"{call}, {element_code(dtype)}", f"the parameters do not fit the {kind} distribution")


@rule("bernoulli")
def _bernoulli(low: Lowering, node: Node, chance: Tensor) -> Tensor:
    call = f"ab_random_bernoulli({_GENERATOR}, {element_code(chance.dtype)}, {low.dense(chance).pointer}"
    return _draw(low, low.empty(chance.dtype, chance.shape), call, "Expected p_in >= 0 && p_in <= 1 to be true")
