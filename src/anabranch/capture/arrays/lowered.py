"""The NumPy that PyTorch's operators do in the graph. Each function gives None for a call that it leaves to NumPy."""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from anabranch import torchlib
from anabranch.capture.arrays import foreign, held
from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import Array, class_of, is_number, options_of
from anabranch.capture.prelude import ndarrays as prelude
from anabranch.ir import DType, Value, ops, sizes
from anabranch.ir.interface import ndarrays

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_RENAMED = {"divide": "div", "power": "pow", "equal": "eq", "fabs": "abs", "rint": "round", "invert": "bitwise_not"}
_COMPARISONS = "equal not_equal less less_equal greater greater_equal".split()
_TESTS = "isnan isinf isfinite logical_not logical_and logical_or".split()
# The ufuncs that PyTorch computes alike, for each kind of dtype.
_ON_NUMBERS = "add subtract multiply negative absolute square maximum minimum".split()
_ON_BITS = "bitwise_and bitwise_or bitwise_xor invert".split()
_ON_FLOATS = """divide power fabs sqrt exp expm1 log log2 log10 log1p floor ceil trunc rint
    sin cos tan sinh cosh tanh arcsin arccos arctan arctan2""".split()
_UFUNCS = {
    DType.bool: {*_COMPARISONS, *_TESTS, *_ON_BITS},
    DType.int64: {*_COMPARISONS, *_TESTS, *_ON_NUMBERS, *_ON_BITS},
    **dict.fromkeys((DType.float32, DType.float64), frozenset({*_COMPARISONS, *_TESTS, *_ON_NUMBERS, *_ON_FLOATS})),
}
_REDUCTIONS = {
    **{name: (prelude.reduce, getattr(torch, name)) for name in ("sum", "mean", "any", "all")},
    **{name: (prelude.extreme, getattr(torch, name)) for name in ("amax", "amin", "argmax", "argmin")},
    **{"max": (prelude.extreme, torch.amax), "min": (prelude.extreme, torch.amin)},
}
SPLITS = ("split", "array_split", "hsplit", "vsplit")
REARRANGEMENTS = {
    name: getattr(prelude, name) for name in "reshape ravel flatten copy transpose swapaxes expand_dims squeeze".split()
}


def _dtype(dtype: np.dtype[Any]) -> DType | None:
    return next((own for own in _UFUNCS if own.numpy == dtype), None)


def _is_operand(value: Any) -> bool:
    is_long = type(value) is int and not -(2**63) <= value < 2**63
    return type(value) is Array or ndarrays.fits(value) or (is_number(value) and not is_long)


def _cast(m: Machine, tensor: Value, dtype: DType) -> Value:
    return calls.call(m, torch.Tensor.to, (tensor, torchlib.to_torch_dtype(dtype)))


def _like(example: Any, found: Any) -> Any:
    return None if found is None else (held.array if type(example) is np.ndarray else held.scalar)(found)


def _on_tensors(m: Machine, function: Any, args: Sequence[Any], kwargs: dict[str, Any], example: Any) -> Any:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return None

    def plain(value: Any) -> Any:
        return held.tensor(m, value) if class_of(value) is np.ndarray else held.number(m, value)

    found = calls.call(m, function, list(map(plain, args)), {key: plain(value) for key, value in kwargs.items()})
    return m.each(found, lambda option: _like(example, option))


def ufunc(m: Machine, name: str, args: Sequence[Any], trial: foreign.Call) -> Any:
    if not all(map(_is_operand, args)) or not ndarrays.fits(trial.result):
        return None
    is_test = name in _COMPARISONS or name in _TESTS
    dtype = _dtype(np.result_type(*trial.given[0]) if is_test else trial.result.dtype)
    if dtype is None or name not in _UFUNCS[dtype]:
        return None
    tensors = [held.tensor(m, arg) for arg in args]
    if any(x.dtype.is_complex for x in tensors):  # The absolute value, whose dtype is not its operand's.
        return None
    tensors = [_cast(m, x, dtype) for x in tensors]
    if len(tensors) == 2:
        calls.call(m, prelude.require_broadcast, tensors)
    return _like(trial.result, calls.call(m, getattr(torch, _RENAMED.get(name, name)), tensors))


def reduction(m: Machine, name: str, args: Sequence[Any], kwargs: dict[str, Any], trial: foreign.Call) -> Any:
    if name == "prod" and len(args) == 1 and not kwargs and type(trial.result) is np.int64:
        is_shape = isinstance(args[0], tuple) and all(class_of(size) is int for size in args[0])
        return held.scalar(held.tensor(m, calls.call(m, math.prod, args))) if is_shape else None
    if name not in _REDUCTIONS or not args or type(args[0]) is not Array or not ndarrays.fits(trial.result):
        return None
    if (dtype := _dtype(trial.result.dtype)) is None or held.is_scalar(args[0]):
        return None
    if held.tensor(m, args[0]).dtype.is_complex:
        return None
    how, function = _REDUCTIONS[name]
    return _on_tensors(m, how, (function, torchlib.to_torch_dtype(dtype), *args), kwargs, trial.result)


def conversion(m: Machine, name: str, args: Sequence[Any], trial: foreign.Call) -> Any:
    """`astype`, `np.asarray`, `np.float32(x)` and their like, where no value is out of range."""
    if not args or not _is_operand(args[0]) or not ndarrays.fits(trial.result):
        return None
    if trial.result is trial.given[0][0] and type(args[0]) is Array:
        return args[0]
    source, dtype = held.tensor(m, args[0]), _dtype(trial.result.dtype)
    if dtype is None or source.rank != trial.result.ndim or source.dtype.is_complex:
        return None
    return (
        None
        if source.dtype.is_float and dtype is DType.int64
        else _like(trial.result, ops.arranged(_cast(m, source, dtype), source, rule="unless row-major"))
    )


def rearrangement(m: Machine, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not args or class_of(args[0]) is not np.ndarray or not _is_operand(args[0]):
        return None
    if orders := [arg for arg in (*args, *kwargs.values()) if type(arg) is str]:
        if orders[0].upper() in ("K", "A") and name != "copy":
            raise Refusal(f"the order {orders[0]!r} depends on how an array lies in memory", "use 'C' or 'F'")
        return None
    return _on_tensors(m, REARRANGEMENTS[name], args, kwargs, np.empty(0))


def split(m: Machine, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The parts are views."""
    if not args or type(args[0]) is not Array or held.is_scalar(args[0]):
        return None
    return calls.call(m, getattr(prelude, name), args, kwargs)


def _index(m: Machine, part: Any) -> Any:
    """One part of a key as PyTorch takes it, or False."""
    part = m.concrete(held.number(m, m.concrete(part)))
    if type(part) is slice:
        start, stop, step = (held.number(m, m.concrete(x)) for x in (part.start, part.stop, part.step))
        is_forward = step is None or (step > 0 if not isinstance(step, Value) else sizes.lower(step.type.value) > 0)
        return is_forward and slice(start, stop, step)
    if class_of(part) is np.ndarray:
        return (
            _is_operand(part)
            and (own := held.tensor(m, part)).dtype in (DType.int64, DType.bool)
            and own.rank > 0
            and own
        )
    return part if part is None or part is ... or class_of(part) is int or isinstance(part, np.integer) else False


def key_of(m: Machine, key: Any) -> tuple[tuple[Any, ...], bool] | None:
    """A key that means the same to PyTorch, and whether it gives a view. The two differ on ints among arrays."""
    parts = tuple(_index(m, part) for part in (key if isinstance(key, tuple) else (key,)))
    has_arrays = any(isinstance(part, Value) and part.is_tensor for part in parts)
    has_ints = any(class_of(part) is int or isinstance(part, np.integer) for part in parts)
    if any(part is False for part in parts) or (has_arrays and has_ints):
        return None
    return parts, not has_arrays


def _with_new_axes(x: Value, key: tuple[Any, ...]) -> Value:
    """The same view, with NumPy's stride of 0 on each axis that a None of the key has made."""
    made = [part for part in key if part is None or part is ... or type(part) is slice]
    for place in (place for place, part in enumerate(made) if part is None):
        axis = x.rank - len(made) + place if any(part is ... for part in made[:place]) else place
        rest = ops.select(x, 0, axis=axis)
        x = ops.permute(ops.expand(rest, 1, *rest.shape), dims=(*range(1, axis + 1), 0, *range(axis + 1, x.rank)))
    return x


def item(m: Machine, owner: Any, key: Any) -> Any:
    if not _is_operand(owner) or (found := key_of(m, key)) is None:
        return None
    picked = calls.call(m, torch.Tensor.__getitem__, (held.tensor(m, owner), found[0]))
    if found[1] and any(part is None for part in found[0]):
        picked = m.each(picked, lambda x: _with_new_axes(x, found[0]))
    is_element = not any(part is ... for part in found[0])
    return m.each(picked, lambda x: held.scalar(ops.clone(x)) if is_element and not x.rank else held.array(x))


def set_item(m: Machine, target: Value, key: Any, value: Any) -> bool:
    """Whether it was done."""
    if not _is_operand(value) or (found := key_of(m, key)) is None:
        return False
    source = held.tensor(m, value)
    is_safe = source.dtype is target.dtype or (target.dtype.is_float and not source.dtype.is_complex)
    if type(value) is int and target.dtype.is_integer:
        is_safe = np.iinfo(target.dtype.numpy).min <= value <= np.iinfo(target.dtype.numpy).max
    if not is_safe or (source.rank and not found[1]):
        return False
    if not found[1]:
        calls.call(m, torch.Tensor.__setitem__, (target, found[0], _cast(m, source, target.dtype)))
        return True
    window = calls.call(m, torch.Tensor.__getitem__, (target, found[0]))
    if len(options_of(window)) != 1 or source.rank > window.rank:
        return False
    calls.call(m, prelude.assign, (window, source))
    return True
