"""The ONNX nodes for each legal operation that has no region."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from anabranch.backends.onnx import precision
from anabranch.backends.onnx.graph import Writer, element_type, is_widened, onnx_type
from anabranch.ir import DType, Node, Op, Value, ops, sizes

_SAME = "exp log sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf floor ceil round div neg abs"
_ELEMENTWISE = {name: name.capitalize() for name in f"{_SAME} add sub mul pow mod where relu".split()}
_ELEMENTWISE |= {"minimum": "Min", "maximum": "Max", "eq": "Equal", "lt": "Less", "le": "LessOrEqual"}
_REDUCTIONS = {"sum": "ReduceSum", "prod": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}
_COMBINATIONS = {"set": "none", "add": "add", "mul": "mul", "maximum": "max", "minimum": "min"}
_INT64 = ir.DataType.INT64

# Each takes the writer, the node, its operands as ONNX values, and its attributes.
TRANSLATIONS: dict[Op, Callable[..., Any]] = {
    ops.const: lambda w, n, *, value: w.constant(np.array(value)),
    ops.constant: lambda w, n, *, value, dtype, device: _constant(w, value, dtype),
    ops.to_device: lambda w, n, x, *, device: x,
    ops.cast: lambda w, n, x, *, dtype: _cast(w, n, x),
    ops.item: lambda w, n, x: _cast(w, n, x),
    ops.size: lambda w, n, x, *, axis: w("Squeeze", w("Shape", x, start=axis, end=axis + 1)),
    ops.iota: lambda w, n, count, *, device: w("Range", 0, count, 1),
    ops.reshape: lambda w, n, x, *shape: w("Reshape", x, _vector(w, n.operands[1:], shape), allowzero=1),
    ops.expand: lambda w, n, x, *shape: w("Expand", x, _vector(w, n.operands[1:], shape)),
    ops.permute: lambda w, n, x, *, dims: w("Transpose", x, perm=list(dims)) if dims else x,
    ops.unsqueeze: lambda w, n, x, *, axis: w("Unsqueeze", x, [axis]),
    ops.select: lambda w, n, x, position, *, axis: w("Gather", x, position, axis=axis),
    ops.index: lambda w, n, x, rows, *, wrap, error: w("Gather", x, rows, axis=0),
    ops.concat: lambda w, n, *parts, axis: w("Concat", *parts, axis=axis),
    ops.scan: lambda w, n, x, *, fn, axis: w("CumSum", x, axis),
    ops.reduce: lambda w, n, x, *, fn, axes: w(_REDUCTIONS[fn], x, list(axes), keepdims=0),
    ops.softmax: lambda w, n, x, *, axis, log: w("LogSoftmax" if log else "Softmax", x, axis=axis),
    ops.gelu: lambda w, n, x, *, approximate: w("Gelu", x, approximate="tanh" if approximate else "none"),
    ops.matmul: lambda w, n, a, b: w("MatMul", a, b),
    ops.fft: lambda w, n, x, length, *, kind: w("DFT", x),
    ops.list_len: lambda w, n, items: w("SequenceLength", items),
    ops.list_get: lambda w, n, items, position: w("SequenceAt", items, position),
    ops.list_append: lambda w, n, items, value: w("SequenceInsert", items, value),
    ops.list_delete: lambda w, n, items, position: w("SequenceErase", items, position),
    ops.list_stack: lambda w, n, items: w("ConcatFromSequence", items, axis=0, new_axis=1),
    ops.list_cat: lambda w, n, items, *, axis: w("ConcatFromSequence", items, axis=axis),
}


def translate(write: Writer, node: Node, operands: list[ir.Value]) -> list[ir.Value]:
    def build(operands: Sequence[ir.Value]) -> Any:
        return TRANSLATIONS[node.op](write, node, *operands, **node.attrs)

    if any(is_widened(value.type) for value in (*node.operands, *node.results)):
        pairs = zip(operands, node.operands, strict=True)
        found = build([write("Cast", x, to=ir.DataType.FLOAT) if old.is_tensor else x for x, old in pairs])
        found = write("Cast", found, to=ir.DataType.BFLOAT16) if node.result.is_tensor else found
    elif precision.summed_axes(node):
        found = precision.with_accurate_sums(write, node, operands, build)
    elif node.op in TRANSLATIONS:
        found = build(operands)
    else:
        name = node.attrs["fn"] if node.op is ops.scalar else node.op.name
        found = _elementwise(write, node, name, precision.with_exact_constants(write, node, name, operands))
    return found if isinstance(found, list) else [found]


def _translates(op: Op) -> Callable[[Callable[..., Any]], Any]:
    return lambda define: TRANSLATIONS.setdefault(op, define)


def _elementwise(w: Writer, node: Node, name: str, operands: list[ir.Value]) -> ir.Value:
    if name in ("int", "float"):
        return _cast(w, node, operands[0])
    if name in ("not", "and", "or", "xor"):
        prefix = "" if element_type(node.result.type) is ir.DataType.BOOL else "Bitwise"
        return w(prefix + name.capitalize(), *operands)
    if name == "ne":
        return w("Not", w("Equal", *operands))
    if name == "fmod":
        return w("Mod", *operands, fmod=1)
    if name == "floordiv":  # Of integers: Div truncates, and Mod follows the floor.
        quotient = w("Div", *operands)
        if all(x.is_scalar and sizes.lower(x.type.value) >= 0 for x in node.operands):
            return quotient
        same = w("Equal", w("Mod", *operands), w("Sub", operands[0], w("Mul", quotient, operands[1])))
        return w("Sub", quotient, w("Cast", w("Not", same), to=element_type(node.result.type)))
    if name == "broadcast":
        return w("Where", w("Equal", operands[0], 1), operands[1], operands[0])
    return w(_ELEMENTWISE[name], *operands)


def _cast(w: Writer, node: Node, x: ir.Value) -> ir.Value:
    """The first operand in the element type of the result."""
    wanted = element_type(node.result.type)
    return x if element_type(node.operands[0].type) is wanted else w("Cast", x, to=wanted)


def _constant(w: Writer, array: np.ndarray, dtype: DType) -> ir.Value:
    """A transposed view shares its initializer with the array that it views."""
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    if array.flags.c_contiguous or not array.transpose(order).flags.c_contiguous:
        return w.constant(array, dtype)
    return w("Transpose", w.constant(array.transpose(order), dtype), perm=np.argsort(order).tolist())


def _vector(w: Writer, ints: Sequence[Value], values: Sequence[ir.Value]) -> Any:
    """Some ints as a tensor of rank 1."""
    if all(size.constant is not None for size in ints):
        return np.array([size.constant for size in ints], np.int64)
    pairs = zip(ints, values, strict=True)
    parts = [w("Unsqueeze", value, [0]) if size.constant is None else [size.constant] for size, value in pairs]
    return w("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]


@_translates(ops.full)
def _full(w: Writer, node: Node, value: ir.Value, *shape: ir.Value, dtype: DType, device: str) -> ir.Value:
    number = node.operands[0].constant
    if number is not None and dtype in (DType.float32, DType.float64):
        with np.errstate(over="ignore"):
            value = w.constant(np.array(number).astype(dtype.numpy))
    elif dtype is not DType.bfloat16:
        value = _cast(w, node, value)
    filled = w("Expand", value, _vector(w, node.operands[1:], shape)) if shape else value
    return _cast(w, node, filled) if dtype is DType.bfloat16 else filled


@_translates(ops.slice_)
def _slice(w: Writer, node: Node, x: ir.Value, *bounds: ir.Value, axes: tuple[int, ...]) -> ir.Value:
    if not axes:
        return x
    starts, counts, steps = (_vector(w, node.operands[1 + at :: 3], bounds[at::3]) for at in range(3))
    reach = counts if all(step.constant == 1 for step in node.operands[3::3]) else w("Mul", counts, steps)
    ends = (
        starts + reach if isinstance(starts, np.ndarray) and isinstance(reach, np.ndarray) else w("Add", starts, reach)
    )
    return w("Slice", x, starts, ends, list(axes), steps)


@_translates(ops.flip)
def _flip(w: Writer, node: Node, x: ir.Value, *, axes: tuple[int, ...]) -> ir.Value:
    return w("Slice", x, [-1] * len(axes), [-(2**62)] * len(axes), list(axes), [-1] * len(axes)) if axes else x


@_translates(ops.index_put)
def _index_put(w: Writer, node: Node, base: Any, value: Any, rows: Any, *, combine: str, **_: Any) -> ir.Value:
    """Not ScatterND: ONNX Runtime spreads that over threads, which race on a repeated index."""
    places = w("Expand", w("Unsqueeze", rows, [1]), w("Shape", value))
    return w("ScatterElements", base, places, value, axis=0, reduction=_COMBINATIONS[combine])


@_translates(ops.nonzero)
def _nonzero(w: Writer, node: Node, x: ir.Value) -> ir.Value:
    if node.operands[0].rank:
        return w("Transpose", w("NonZero", x), perm=[1, 0])
    return w("Slice", w("Transpose", w("NonZero", w("Unsqueeze", x, [0])), perm=[1, 0]), [0], [0], [1])


@_translates(ops.arg_reduce)
def _arg_reduce(w: Writer, node: Node, x: ir.Value, *, fn: str, axis: int) -> list[ir.Value]:
    places = w(f"Arg{fn.capitalize()}", x, axis=axis, keepdims=1)
    return [w("Squeeze", found, [axis]) for found in (w("GatherElements", x, places, axis=axis), places)]


@_translates(ops.argsort)
def _argsort(w: Writer, node: Node, x: ir.Value, count: ir.Value, *, axis: int, descending: bool, **_: str) -> ir.Value:
    """Equal elements keep their order, whatever `ties` asks for."""

    def top(keys: ir.Value, kept: ir.Value) -> ir.Value:
        return w.many("TopK", 2, [keys, kept], axis=axis, largest=int(descending))[1]

    kept, dtype = w("Unsqueeze", count, [0]), node.operands[0].dtype
    if not dtype.is_float:
        return top(w("Cast", x, to=_INT64), kept)
    nans = w("IsNaN", x)
    flags = w("Cast", nans, to=_INT64)

    def with_nans() -> ir.Value:
        """TopK has no place for NaN. It is stable, so sort by the numbers and then by which are NaN."""
        order = top(w("Where", nans, dtype.numpy.type(math.inf), x), w("Shape", x, start=axis, end=axis + 1))
        return w("GatherElements", order, top(w("GatherElements", flags, order, axis=axis), kept), axis=axis)

    found = w("Greater", w("ReduceSum", flags, keepdims=0), 0)
    return w.branch(found, onnx_type(node.result.type), with_nans, lambda: top(x, kept))


@_translates(ops.linear)
def _linear(w: Writer, node: Node, x: ir.Value, weight: ir.Value, *bias: ir.Value) -> ir.Value:
    """Gemm reads the weight transposed, so one that is tied to an embedding is stored once."""
    rank = node.operands[0].rank
    if rank == 2:
        return w("Gemm", x, weight, *bias, transB=1)
    rows = w("Gemm", w("Flatten", x, axis=rank - 1), weight, *bias, transB=1)
    return w("Reshape", rows, w("Concat", w("Shape", x, end=-1), w("Shape", weight, end=1), axis=0), allowzero=1)


@_translates(ops.layer_norm)
def _layer_norm(w: Writer, node: Node, x: ir.Value, *affine: Any, eps: float) -> ir.Value:
    scale = affine or [w("Expand", w("CastLike", 1.0, x), w("Shape", x, start=-1))]
    return w("LayerNormalization", x, *scale, axis=-1, epsilon=float(eps))


def _window(stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]) -> dict[str, list[int]]:
    return {"strides": list(stride), "pads": [*padding, *padding], "dilations": list(dilation)}


@_translates(ops.conv)
def _conv(w: Writer, node: Node, *operands: ir.Value, groups: int, **geometry: Any) -> ir.Value:
    return w("Conv", *operands, group=groups, **_window(**geometry))


@_translates(ops.max_pool)
def _max_pool(w: Writer, node: Node, x: ir.Value, *, kernel: Sequence[int], **geometry: Any) -> ir.Value:
    return w("MaxPool", x, kernel_shape=list(kernel), **_window(**geometry))


@_translates(ops.random)
def _random(w: Writer, node: Node, a: Any, b: Any, *shape: ir.Value, kind: str, **_: Any) -> ir.Value:
    """A vector of uniform draws: SplitMix64 of a counter, from a start that the runtime draws.

    ONNX Runtime gives the nodes of a model adjacent seeds for a linear generator, so their own streams correlate.
    """
    salt = int.from_bytes(hashlib.sha256(str(w.value().name).encode()).digest()[:8], "little")
    start = w("Cast", w("RandomUniform", shape=[1], high=2.0**53, dtype=ir.DataType.DOUBLE), to=ir.DataType.UINT64)
    counter = w("Cast", w("Range", 0, shape[0], 1), to=ir.DataType.UINT64)
    bits = w("Add", w("Add", start, np.uint64(salt)), w("Mul", counter, np.uint64(0x9E3779B97F4A7C15)))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        shifted = w("BitShift", bits, np.uint64(shift), direction="RIGHT")
        bits = w("Mul", w("BitwiseXor", bits, shifted), np.uint64(factor))
    return w("Mul", w("Cast", w("BitShift", bits, np.uint64(11), direction="RIGHT"), to=ir.DataType.DOUBLE), 2.0**-53)


@_translates(ops.list_new)
def _list_new(w: Writer, node: Node, *items: ir.Value, item: Any) -> ir.Value:
    return w("SequenceConstruct", *items) if items else w("SequenceEmpty", dtype=element_type(node.result.type))


@_translates(ops.list_insert)
def _list_insert(w: Writer, node: Node, items: ir.Value, position: ir.Value, value: ir.Value) -> ir.Value:
    length = w("SequenceLength", items)
    position = w("Where", w("Less", position, 0), w("Add", position, length), position)
    return w("SequenceInsert", items, value, w("Clip", position, 0, length))


@_translates(ops.list_tensor)
def _list_tensor(w: Writer, node: Node, items: ir.Value, *, dtype: DType, device: str) -> ir.Value:
    def stacked() -> ir.Value:
        return _cast(w, node, w("ConcatFromSequence", items, axis=0, new_axis=1))

    some = w("Greater", w("SequenceLength", items), 0)
    return w.branch(some, onnx_type(node.result.type), stacked, lambda: w.constant(np.zeros(0, dtype.numpy), dtype))
