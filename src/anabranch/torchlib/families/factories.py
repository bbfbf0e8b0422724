"""Tensors made from sizes, ranges and Python data."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from anabranch.errors import CaptureError
from anabranch.ir import CertainFailure, DType, ListType, ScalarType, TensorType, Value, ops
from anabranch.torchlib import blocks as b
from anabranch.torchlib import storage
from anabranch.torchlib.arguments import (
    differ,
    integer,
    integers,
    is_number,
    is_sequence,
    is_tensor,
    length_of,
    number,
    real,
    require,
    same,
    same_shape,
    spread,
    surely,
    values_in,
)
from anabranch.torchlib.context import MODE, Unsupported, only
from anabranch.torchlib.convert import constant, default_float, to_device, to_dtype, to_torch_dtype
from anabranch.torchlib.families.metadata import Size
from anabranch.torchlib.promotion import as_tensor, cast, checked, dtype_of_number, promote_types
from anabranch.torchlib.registry import define
from anabranch.torchlib.strides import settled

_LANES = 8  # Of the vectors in eager's `arange` of float32.


def _placement(
    default: DType,
    home: str | None = None,
    /,
    *,
    dtype: Any = None,
    device: Any = None,
    layout: Any = None,
    requires_grad: bool = False,
    pin_memory: bool | None = False,
    memory_format: Any = None,
) -> dict[str, Any]:
    """The dtype and device that the options of a factory ask for."""
    only(layout in (None, torch.strided) and memory_format in (None, torch.preserve_format, torch.contiguous_format))
    if requires_grad:
        raise Unsupported("pass no `requires_grad` to a factory; call `.requires_grad_()` on its result")
    found = default if dtype is None else to_dtype(dtype)
    return {"dtype": found, "device": home if device is None and home else to_device(device)}


def placement(default: DType, home: str | None = None, /, **options: Any) -> dict[str, Any]:
    """The same, for a factory that makes no complex tensors."""
    place = _placement(default, home, **options)
    only(not place["dtype"].is_complex)
    return place


def like(emit: Callable[..., Value]) -> Callable[..., Value]:
    """A `*_like` factory. Its result has the strides of `x`, which decide whether a later `reshape` copies."""

    def make(x: Value, *args: Any, **options: Any) -> Value:
        made = emit(x, *args, **options)
        if x.rank < 2 or made.device != x.device or options.get("memory_format") is torch.contiguous_format:
            return made
        return ops.update(cast(ops.detach(x), made.dtype), made, axes=(), combine="set")

    return make


def _constant_factories(name: str, value: int) -> None:
    def make(*sizes: Any, size: Any = None, **options: Any) -> Value:
        return ops.full(value, *spread(sizes, size), **_placement(default_float(), **options))

    def new(x: Value, *sizes: Any, size: Any = None, **options: Any) -> Value:
        return ops.full(value, *spread(sizes, size), **_placement(x.dtype, x.device, **options))

    define(f"torch.{name}")(make)
    define(f"Tensor.new_{name}")(new)
    define(f"torch.{name}_like")(like(lambda x, **options: new(x, x.shape, **options)))


_constant_factories("zeros", 0)
_constant_factories("ones", 1)
_constant_factories("empty", 0)


def _full(size: Any, value: Any, place: dict[str, Any]) -> Value:
    only(is_sequence(size))
    shape = integers(size)
    count = ops.product(shape) if place["dtype"] in (DType.float16, DType.bfloat16) else 0
    return ops.full(checked(value, place["dtype"], count), *shape, **place)


@define("torch.full")
def full(size: Any, fill_value: Any, **options: Any) -> Value:
    value = number(fill_value)
    return _full(size, value, placement(dtype_of_number(value), **options))


@define("Tensor.new_full")
def new_full(x: Value, size: Any, fill_value: Any, **options: Any) -> Value:
    return _full(size, fill_value, placement(x.dtype, x.device, **options))


define("torch.full_like")(like(lambda x, fill_value, **options: new_full(x, x.shape, fill_value, **options)))
define("torch.scalar_tensor")(lambda s, **options: _full((), s, placement(default_float(), **options)))


@define("torch.arange")
def arange(*bounds: Any, start: Any = 0, end: Any = None, step: Any = 1, **options: Any) -> Value:
    if len(bounds) == 1 and end is None:
        end = bounds[0]
    else:
        start, end, step = (*bounds, *(start, end, step)[len(bounds) :])
    start, end, step = map(number, (start, end, step))
    if isinstance(dtype := options.get("dtype"), torch.dtype) and not (dtype.is_floating_point or dtype.is_complex):
        start, end, step = (int(x) if type(x) is float and x.is_integer() else x for x in (start, end, step))
    whole = float not in map(ops.kind_of, (start, end, step))
    place = placement(DType.int64 if whole else default_float(), **options)
    only(place["dtype"].is_float or (whole and place["dtype"].is_integer))
    start, end, step = map(integer if whole else real, (start, end, step))
    require(differ(step, 0), "step must be nonzero")
    require(
        ((step > 0) & (end >= start)) | ((step < 0) & (end <= start)), "the bounds do not agree with the step's sign"
    )
    if whole:
        count = (end - start + step - 1) // step if surely(step > 0) else -((start - end) // step)
    else:
        require(abs(end - start) < math.inf, "unsupported range: ", start, " -> ", end)
        count = ops.apply("ceil", (end - start) / step)
    at = ops.iota(count, device=place["device"])

    def counted(at: Value, start: Any) -> Value:
        steps = cast(at, DType.int64 if whole else DType.float64)
        steps = steps if surely(same(step, 1)) else steps * step
        return cast(steps if not is_tensor(start) and surely(same(start, 0)) else steps + start, place["dtype"])

    is_exact = all(not isinstance(x, Value) and float(x).is_integer() for x in (start, step))
    if whole or is_exact or (place["dtype"], place["device"]) != (DType.float32, "cpu"):
        return counted(at, start)
    # Eager fills pairs of vectors, each from its rounded first element. An index that is made of one depends on that.
    lane = b.where(at < count - count % (2 * _LANES), at % _LANES, 0)
    return counted(lane, cast(counted(at - lane, start), DType.float64))


def spaced(start: Any, end: Any, steps: Any, dtype: DType, device: str) -> Value:
    """With eager's roundings. The second half counts from the end, which makes that exact."""
    only(not any(is_tensor(bound) and bound.rank for bound in (start, end)))
    steps, wide = integer(steps), dtype if dtype.is_half else DType.float64  # A product of two float32 is exact there.
    require(steps >= 0, "number of steps must be non-negative")
    start, end, gaps = (
        ops.full(x, dtype=dtype, device=device) for x in (real(start), real(end), real(b.maximum(steps - 1, 1)))
    )
    at, step = ops.iota(steps, device=device), cast((end - start) / gaps, wide)
    rising, falling = cast(at, wide) * step + cast(start, wide), cast(end, wide) - cast(steps - 1 - at, wide) * step
    return cast(b.where(at < b.maximum(steps // 2, 1), rising, falling), dtype)


@define("torch.linspace")
def linspace(start: Any, end: Any, steps: Any, **options: Any) -> Value:
    place = placement(default_float(), **options)
    only(place["dtype"].is_float)
    return spaced(start, end, steps, **place)


@define("torch.logspace")
def logspace(start: Any, end: Any, steps: Any, base: Any = 10.0, **options: Any) -> Value:
    place = placement(default_float(), **options)
    only(place["dtype"].is_float)
    return cast(real(base) ** spaced(start, end, steps, DType.float64, place["device"]), place["dtype"])


@define("torch.eye")
def eye(n: Any, m: Any = None, **options: Any) -> Value:
    place = _placement(default_float(), **options)
    rows, columns = (ops.iota(integer(size), device=place["device"]) for size in (n, n if m is None else m))
    return cast(b.unsqueeze(rows, 1).eq(columns), place["dtype"])


def _triangle_indices(lower: bool) -> Callable[..., Value]:
    def emit(row: Any, col: Any, offset: Any = 0, **options: Any) -> Value:
        place = placement(DType.int64, **options)
        only(place["dtype"] is not DType.bool)
        rows, columns = (ops.iota(integer(size), device=place["device"]) for size in (row, col))
        gap = columns - b.unsqueeze(rows, 1)
        return cast(b.swap(ops.nonzero(gap <= integer(offset) if lower else gap >= integer(offset))), place["dtype"])

    return emit


define("torch.tril_indices")(_triangle_indices(True))
define("torch.triu_indices")(_triangle_indices(False))


def _window(shape: Callable[..., Value]) -> Callable[..., Value]:
    """A window function, given by its value at each fraction of the period."""

    def emit(window_length: Any, periodic: bool = True, *args: Any, **options: Any) -> Value:
        named = {key: options.pop(key) for key in ("alpha", "beta") if key in options}
        place, length = placement(default_float(), **options), integer(window_length)
        only(place["dtype"].is_float)
        at = cast(ops.iota(length, device=place["device"]), DType.float64)
        values = shape(at / b.maximum(length if periodic else length - 1, 1), *args, **named)
        return cast(b.where(same(length, 1), 1, values), place["dtype"])

    return emit


define("torch.hann_window")(_window(lambda t: 0.5 - 0.5 * ops.cos(2 * math.pi * t)))
define("torch.hamming_window")(_window(lambda t, alpha=0.54, beta=0.46: alpha - beta * ops.cos(2 * math.pi * t)))
define("torch.bartlett_window")(_window(lambda t: 1 - abs(2 * t - 1)))
define("torch.blackman_window")(
    _window(lambda t: 0.42 - 0.5 * ops.cos(2 * math.pi * t) + 0.08 * ops.cos(4 * math.pi * t))
)


def _require_alike(first: Value, row: Value) -> None:
    is_alike = same_shape(row.shape, first.shape)
    cause = "the first of these rows is empty and a later one is not, which eager drops without a word"
    require(is_alike | (b.numel(first) > 0), cause, kind=CaptureError)
    require(is_alike, "expected sequences of equal length", kind=ValueError)


def _dtype_of_data(data: Any) -> DType | None:
    """The dtype that `torch.tensor` infers; None where there is no element."""
    if isinstance(data, Value):
        type_ = data.type
        while isinstance(type_, ListType):
            type_ = type_.item
        return type_.dtype if isinstance(type_, TensorType) else dtype_of_number(type_.kind())
    if isinstance(data, (np.ndarray, np.generic)):
        return to_dtype(torch.as_tensor(np.zeros(0, data.dtype)).dtype)
    if not is_sequence(data):
        return dtype_of_number(data)
    found = [dtype for dtype in map(_dtype_of_data, data) if dtype is not None]
    return functools.reduce(promote_types, found) if found else None


def _assemble(data: Any, dtype: DType, device: str) -> Value:
    if next(values_in(data), None) is None:
        return constant(torch.tensor(data, dtype=to_torch_dtype(dtype), device=device))
    if is_tensor(data):  # Inside a sequence, a tensor counts as one number.
        require(same(b.numel(data), 1), "only one element tensors can be converted to Python scalars", kind=ValueError)
        return as_tensor(b.reshape(ops.detach(data), []), dtype, device)
    if not is_sequence(data):
        return ops.full(checked(data, dtype) if dtype.is_integer else number(data), dtype=dtype, device=device)
    if not isinstance(data, Value):
        rows = [_assemble(row, dtype, device) for row in data]
        for row in rows[1:]:
            _require_alike(rows[0], row)
        return b.stack(rows, 0)
    if isinstance(data.type.item, ScalarType):
        if dtype.is_integer and (data.type.item.kind is float or dtype is not DType.int64):
            data = b.build_list(length_of(data), lambda place: checked(ops.list_get(data, place), dtype))
            if isinstance(data, tuple):
                return _assemble(data, dtype, device)
        return cast(ops.list_tensor(data, dtype=ops.REAL_OF.get(dtype, dtype), device=device), dtype)
    length = length_of(data)

    def stacked() -> Value:
        rows = b.build_list(length, lambda place: _assemble(ops.list_get(data, place), dtype, device))

        def alike(place: Any) -> Value:
            _require_alike(ops.list_get(rows, 0), row := ops.list_get(rows, place))
            return row

        return ops.list_stack(b.build_list(length, alike) if isinstance(data.type.item, ListType) else rows)

    if isinstance(data.type.item, TensorType):
        return b.either(length > 0, stacked, lambda: ops.full(0, 0, dtype=dtype, device=device))
    return stacked() if length > 0 else ops.full(0, 0, dtype=dtype, device=device)


def from_data(data: Any, dtype: DType | None, device: str, empty: DType | None = None) -> Value:
    """A tensor from nested sequences. `empty` is the dtype if there is no element; None is the default one."""
    if dtype is None:
        dtype, empty = _dtype_of_data(data), empty or default_float()
        # The dtype of a list depends on whether it has items, so this splits the program.
        if isinstance(data, Value) and data.is_list and dtype is not empty and not length_of(data) > 0:
            return ops.full(0, 0, dtype=empty, device=device)
        is_flat = isinstance(data, Value) and data.is_list and not isinstance(data.type.item, ListType)
        if dtype is not empty and not is_flat and any(x.is_list for x in values_in(data)):
            made = _assemble(data, dtype or empty, device)
            require(b.numel(made) > 0, "these rows are empty, which gives another dtype", kind=CaptureError)
            return made
    return _assemble(data, dtype or empty or default_float(), device)


@define("torch.tensor")
def tensor(data: Any, **options: Any) -> Value:
    if is_tensor(data):
        return ops.clone(as_tensor(ops.detach(data), **_placement(data.dtype, data.device, **options)))
    if isinstance(data, np.ndarray) and data.ndim > 1 and not data.flags.c_contiguous:  # It keeps the order of axes.
        return settled(tensor(constant(torch.from_numpy(np.array(data))), **options))
    place = _placement(default_float(), **options)
    try:
        return from_data(data, None if options.get("dtype") is None else place["dtype"], place["device"])
    except RuntimeError as error:  # PyTorch itself rejected constant data.
        raise CertainFailure(RuntimeError, str(error)) from None


@define("torch.as_tensor", view=True)
def as_tensor_(data: Any, dtype: Any = None, device: Any = None) -> Value:
    if is_tensor(data):
        return as_tensor(data, **_placement(data.dtype, data.device, dtype=dtype, device=device))
    result = tensor(data, dtype=dtype, device=device)
    if isinstance(data, np.ndarray):
        return storage.parted(result)
    return result if result.node is None or not result.node.op.view else storage.copy(result)


define("torch.from_numpy", view=True)(lambda array: as_tensor_(array, device="cpu"))


@define("torch.asarray", view=True)
def asarray(obj: Any, *, dtype: Any = None, device: Any = None, copy: bool | None = None) -> Value:
    only(copy is not False)
    return ops.clone(as_tensor_(obj, dtype, device)) if copy else as_tensor_(obj, dtype, device)


@define("Tensor.new_tensor")
def new_tensor(x: Value, data: Any, *, dtype: Any = None, device: Any = None, **options: Any) -> Value:
    return tensor(data, dtype=dtype or to_torch_dtype(x.dtype), device=device or x.device, **options)


def _legacy(dtype: Any, device: str, args: tuple[Any, ...]) -> Value:
    """`torch.FloatTensor(...)` and `x.new(...)`, which take either sizes or data."""
    only(not any(is_tensor(each) and each.rank for each in args))
    if len(args) == 1 and not isinstance(args[0], (torch.Size, Size)) and not is_number(args[0]):
        return tensor(args[0], dtype=dtype, device=device)
    return ops.full(0, *spread(args or (0,)), dtype=to_dtype(dtype), device=device)


define("Tensor.new")(lambda x, *args: _legacy(to_torch_dtype(x.dtype), x.device, args))
define("torch.Tensor")(lambda *args: _legacy(MODE.get().default_dtype, "cpu", args))
for _name in "Float Double Half Long Int Short Char Byte Bool".split():
    _dtype = getattr(torch, f"{_name}Tensor").dtype
    define(f"torch.{_name}Tensor")(lambda *args, _dtype=_dtype: _legacy(_dtype, "cpu", args))
