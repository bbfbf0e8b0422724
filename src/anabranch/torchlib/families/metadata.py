"""What a tensor knows of itself, conversions, and the ways from tensors to Python numbers."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from anabranch.ir import BOOL, FLOAT, INT, DType, ListType, Value, ops
from anabranch.ir.types import fits_both_formats
from anabranch.torchlib import blocks as b
from anabranch.torchlib import private, storage, strides
from anabranch.torchlib.arguments import (
    Number,
    axis_of,
    differ,
    integer,
    is_tensor,
    item,
    real,
    require,
    same,
    same_shape,
)
from anabranch.torchlib.context import Mode, Unsupported, only
from anabranch.torchlib.convert import to_device, to_dtype, to_torch_dtype
from anabranch.torchlib.promotion import as_tensor, checked, result_type
from anabranch.torchlib.registry import DEFINITIONS, define


class Size(tuple[Any, ...]):
    """`torch.Size`, whose items may be known only at run time."""

    def numel(self) -> Number:
        return ops.product(self)

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return Size(found) if isinstance(key, slice) else found

    def __add__(self, other: Any) -> Any:
        return Size((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return Size((*other, *self)) if isinstance(other, tuple) else NotImplemented


def _matrix_transpose(x: Value) -> Value:
    require(x.rank != 1, "a matrix transpose is only supported on matrices or batches of matrices, got a 1-D tensor")
    return b.swap(x) if x.rank else x


def _hermitian(x: Value) -> Value:
    require(x.rank in (0, 2), f"tensor.H is only supported on matrices (2-D tensors). Got {x.rank}-D tensor.")
    return _adjoint(x)


@define("torch.imag", view=True)
def _imaginary(x: Value) -> Value:
    require(x.dtype.is_complex, "imag is not implemented for tensors with non-complex dtypes.")
    return storage.parted(ops.imag(x), x)


@define("torch.real", view=True)
def _real(x: Value) -> Value:
    return storage.parted(ops.real(x), x) if x.dtype.is_complex else x


@define("conj", view=True)
def conjugate(x: Value) -> Value:
    return storage.parted(ops.conj(x), x) if x.dtype.is_complex else x


@define("adjoint", view=True)
def _adjoint(x: Value) -> Value:
    return conjugate(_matrix_transpose(x))


_FACTS: dict[str, Callable[[Value], Any]] = {
    "shape": lambda x: Size(x.shape),
    "dtype": lambda x: to_torch_dtype(x.dtype),
    "device": lambda x: torch.device(x.device),
    "ndim": lambda x: x.rank,
    "layout": lambda x: torch.strided,
    "itemsize": lambda x: x.dtype.itemsize,
    "nbytes": lambda x: b.numel(x) * x.dtype.itemsize,
    **{f"is_{kind}": lambda x: False for kind in "sparse sparse_csr quantized mkldnn nested".split()},
    **{
        f"is_{kind}": lambda x, kind=kind: x.device.partition(":")[0] == kind
        for kind in "cpu cuda meta mps xpu xla mtia ipu vulkan maia".split()
    },
}
_VIEWS: dict[str, Callable[[Value], Value]] = {
    "T": lambda x: b.permute(x, range(x.rank)[::-1]),
    "mT": _matrix_transpose,
    "H": _hermitian,
    "mH": _adjoint,
    "real": _real,
    "imag": _imaginary,
}


def attribute(x: Value, name: str, mode: Mode) -> Any:
    """`x.name`, for what is not a method."""
    if name in _FACTS:
        return _FACTS[name](x)
    if name not in _VIEWS:
        if inspect.isdatadescriptor(getattr(torch.Tensor, name, None)):
            raise Unsupported(f"a graph does not keep a tensor's `{name}`")
        raise AttributeError(f"'Tensor' object has no attribute '{name}'")
    if not x.dtype.is_complex and (name == "real" or not x.rank and name != "T"):
        return _VIEWS[name](x)  # It is the tensor itself.
    found = _VIEWS[name](x := x if mode.grad else ops.detach(x, keeps_flag=True))
    return storage.alias(x) if found is x else found


@define("Tensor.size", metadata=True)
def size(x: Value, dim: Any = None) -> Any:
    if dim is None:
        return Size(x.shape)
    require(x.rank > 0, "Dimension specified but tensor has no dimensions", kind=IndexError)
    if isinstance(position := integer(dim), int):
        return x.size(axis_of(position, x.rank))
    require((position >= -x.rank) & (position < x.rank), "Dimension out of range: ", position, kind=IndexError)
    found = x.size(0)
    for axis in range(1, x.rank):
        found = b.where(same(position % x.rank, axis), x.size(axis), found)
    return b.maximum(found, 0)


_QUESTIONS: dict[str, Any] = {
    "Tensor.dim Tensor.ndimension": lambda x: x.rank,
    "numel Tensor.nelement": b.numel,
    "Tensor.element_size": lambda x: x.dtype.itemsize,
    "is_floating_point": lambda x: x.dtype.is_float,
    "is_complex": lambda x: x.dtype.is_complex,
    "is_signed": lambda x: to_torch_dtype(x.dtype).is_signed,
    "get_device": lambda x: -1 if x.device == "cpu" else torch.device(x.device).index,
    "is_same_size": lambda x, other: same_shape(x.shape, other.shape),
    "torch.result_type": lambda tensor, other: to_torch_dtype(result_type(tensor, other)),
    "torch.promote_types": torch.promote_types,
    "torch.can_cast": torch.can_cast,
    "torch.broadcast_shapes": lambda *shapes: Size(
        b.broadcast_shape(*(s if isinstance(s, tuple | list) else [s] for s in shapes))
    ),
}
for _names, _emit in _QUESTIONS.items():
    define(_names, metadata=True)(_emit)
DEFINITIONS[private.INFER_SIZE] = DEFINITIONS[torch.broadcast_shapes]


@define("Tensor.item", metadata=True)
def item_(x: Value) -> Number:
    return item(x)


@define("Tensor.__bool__ is_nonzero", metadata=True)
def truth(x: Value) -> Number:
    require(same(b.numel(x), 1), "Boolean value of Tensor with no values or more than one value is ambiguous")
    return item(x) if x.dtype is DType.bool else differ(item(x), 0)


@define("Tensor.__int__", metadata=True)
def to_int(x: Value) -> Number:
    return ops.apply("int", item(x, ValueError))


@define("Tensor.__float__", metadata=True)
def to_float(x: Value) -> Number:
    return real(item(x, ValueError))


@define("Tensor.__index__", metadata=True)
def to_index(x: Value) -> Number:
    require(
        not x.dtype.is_float, "only integer tensors of a single element can be converted to an index", kind=TypeError
    )
    return ops.apply("int", item(x, TypeError))


@define("Tensor.tolist", metadata=True)
def tolist(x: Value) -> Any:
    if not x.rank:
        return ops.item(x)

    def nested(x: Value) -> Any:
        if not x.rank:
            return ops.item(x)
        rows = b.build_list(x.size(0), lambda place: nested(b.select(x, 0, place)))
        return ops.list_new(*rows, item=_row_type(x)) if isinstance(rows, tuple) else rows

    rows = b.build_list(x.size(0), lambda place: (tolist if isinstance(place, int) else nested)(b.select(x, 0, place)))
    return list(rows) if isinstance(rows, tuple) else rows


def _row_type(x: Value) -> Any:
    found: Any = FLOAT if x.dtype.is_float else INT if x.dtype.is_integer else BOOL
    for _ in range(x.rank - 1):
        found = ListType(found)
    return found


def _order_of(x: Value, memory_format: Any) -> tuple[int, ...]:
    """Its axes in that format, from the outermost."""
    if memory_format is torch.contiguous_format:
        return tuple(range(x.rank))
    rank = {torch.channels_last: 4, torch.channels_last_3d: 5}[memory_format]
    require(x.rank == rank, f"required rank {rank} tensor to use {memory_format} format")
    return (0, *range(2, rank), 1)


def _suggests(x: Value, order: tuple[int, ...]) -> Any:
    """Eager's guess of the format, which allows gaps. It shows in a follower of `x` that has no axis of size 1."""
    if x.rank not in (4, 5):
        return True
    follower = ops.arranged(ops.full(0, *[2] * x.rank, dtype=x.dtype, device=x.device), x, rule="channels")
    return ops.has_order(follower, order=order)


@define("Tensor.contiguous", view=True)
def contiguous(x: Value, memory_format: Any = torch.contiguous_format) -> Value:
    if memory_format in (None, torch.preserve_format):
        return x
    order = _order_of(x, memory_format)
    if memory_format is torch.contiguous_format or fits_both_formats(x.type.shape):
        return ops.contiguous(x)
    return b.move(ops.contiguous(b.permute(x, order)), x.rank - 1, 1)


@define("clone", view=True)
def clone(x: Value, *, memory_format: Any = None) -> Value:
    if memory_format in (None, torch.preserve_format):
        return ops.clone(x)
    return strides.in_order(x, _order_of(x, memory_format))


@define("detach", view=True)
def detach(x: Value) -> Value:
    return ops.detach(x)


@define("Tensor.to", view=True)
def to(
    x: Value,
    *args: Any,
    dtype: Any = None,
    device: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: Any = None,
) -> Value:
    flags = [each for each in args if isinstance(each, bool)]
    for each in args[: len(args) - len(flags)]:
        if is_tensor(each):
            dtype, device = to_torch_dtype(each.dtype), each.device
        elif isinstance(each, (torch.dtype, type)):
            dtype = each
        elif each is not None:
            device = each
    target = x.dtype if dtype is None else to_dtype(dtype)
    result, copy = as_tensor(x, target, x.device if device is None else to_device(device)), copy or any(flags[1:])
    if memory_format in (None, torch.preserve_format):
        return ops.clone(result) if copy else result
    order = _order_of(x, memory_format)
    stays = result is x and not copy and _suggests(x, order)
    return b.either(stays, lambda: x, lambda: strides.in_order(result, order))


for _name, _dtype in {
    "float": torch.float32,
    "double": torch.float64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "long": torch.int64,
    "int": torch.int32,
    "short": torch.int16,
    "char": torch.int8,
    "byte": torch.uint8,
    "bool": torch.bool,
}.items():
    define(f"Tensor.{_name}", view=True)(lambda x, *, _dtype=_dtype, **options: to(x, _dtype, **options))
define("Tensor.cpu", view=True)(lambda x, **options: to(x, "cpu", **options))
define("Tensor.cuda", view=True)(
    lambda x, device=None, *_, **options: to(x, "cuda" if device is None else device, **options)
)
define("Tensor.type_as", view=True)(lambda x, other: to(x, other))


@define("Tensor.type", view=True)
def type_(x: Value, dtype: Any = None, non_blocking: bool = False) -> Any:
    sample = torch.empty(0, dtype=to_torch_dtype(x.dtype), device=x.device)
    if dtype is None:
        return sample.type()
    sample = sample.type(dtype)
    return to(x, sample.device, sample.dtype)


define("conj_physical", view=True)(lambda x: ops.conj(x) if x.dtype.is_complex else x)


@define("resolve_conj", view=True)
def resolve_conj(x: Value) -> Value:
    """It copies a lazy conjugate, and only a run can tell whether a complex input is one."""
    only(not x.dtype.is_complex or storage.root(x).node is not None)
    made = storage.root(x).made_by(ops.arranged)
    return ops.clone(x) if made and made.operands[0].made_by(ops.conj) else x


@define("resolve_neg positive", view=True)
def unchanged(x: Value) -> Value:
    only(x.dtype is not DType.bool)
    return x


@define("Tensor.copy_", view=True)
def copy_(x: Value, other: Any, non_blocking: bool = False) -> Value:
    storage.write(x, as_tensor(other, x.dtype, x.device), sources=[other] if is_tensor(other) else [])
    return x


@define("fill")
def fill(x: Value, value: Any) -> Value:
    if is_tensor(value):
        require(value.rank == 0, f"fill_ only supports 0-dimension value tensor but got {value.rank} dimensions.")
        return b.expand(as_tensor(value, x.dtype, x.device), x.shape)
    return b.filled(x, checked(value, x.dtype, b.numel(x)))


define("zero")(lambda x: b.filled(x, 0))


def _refuse(names: str, reason: str) -> None:
    for name in names.split():

        def refuse(*args: Any, _name: str = name, **kwargs: Any) -> None:
            raise Unsupported(f"{_name} {reason}")

        define(name, metadata=True)(refuse)


_refuse(
    """Tensor.storage_offset Tensor.is_contiguous Tensor.data_ptr Tensor.untyped_storage Tensor.is_set_to
    Tensor.is_pinned is_conj is_neg is_inference as_strided_""",
    "depends on how a tensor lies in memory, which a graph does not keep; use views such as `unfold` or `reshape`",
)
_refuse(
    """Tensor.unsqueeze_ Tensor.squeeze_ Tensor.t_ Tensor.transpose_ Tensor.swapaxes_ Tensor.swapdims_ Tensor.resize_
    resize_as_ Tensor.set_""",
    "changes the shape of a tensor in place, which a graph cannot do in this form; write `x = x.view(...)` or the like",
)
_refuse(
    """Tensor.numpy torch.frombuffer torch.from_file Tensor.apply_ Tensor.map_ Tensor.map2_ Tensor.as_subclass""",
    "leaves the graph; move it out of the compiled function, or into one marked with `eager`",
)
_refuse("detach_ Tensor.retain_grad", "changes the gradient history of a tensor in place; use `x = x.detach()`")
