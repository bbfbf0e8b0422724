"""What the program does with NumPy values: calls, operators, attributes, writes, and conversions."""

from __future__ import annotations

import collections
import functools
import operator
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from anabranch.capture.arrays import foreign, held, lowered
from anabranch.capture.builtins import lists, text
from anabranch.capture.builtins.registry import DECLINED, builtin, pure
from anabranch.capture.flow import abstract, iteration
from anabranch.capture.interpreter import attributes, calls, constants
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import MISSING, Array, Method, Rows, class_of, is_number, is_tensor
from anabranch.capture.plan import NumPy
from anabranch.capture.prelude import ndarrays as prelude
from anabranch.capture.pytorch import autograd, leaves
from anabranch.ir import DType, Value, ops

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_UFUNC_NAMES = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "power"},
    **{"neg": "negative", "abs": "absolute", "invert": "invert", "eq": "equal", "ne": "not_equal"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"},
}
_CONVERSIONS = {"astype", "array", "asarray", "asanyarray", "float64", "float32", "int64"}
pure(np.resize, np.setdiff1d, np.setxor1d)


def takes(m: Machine, function: Any, args: Sequence[Any]) -> bool:
    """Whether this pure function, which has an argument that only a run can tell, is NumPy's affair."""
    home = getattr(function, "__objclass__", function)
    is_numpys = isinstance(function, np.ufunc) or str(getattr(home, "__module__", "")).startswith("numpy")
    given = [*args, getattr(function, "__self__", None)]
    return m.plan.numpy is not NumPy.CONSTANTS and (is_numpys or any(held.is_numpy(m.refine(x)) for x in given))


def output_place(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The keyword or the position of the array that a call is given for its result, or None."""
    if kwargs.get("out") is not None:
        return "out"
    return function.nin if isinstance(function, np.ufunc) and len(args) > function.nin else None


def _first(m: Machine, found: Any, otherwise: Callable[[], Any]) -> Any:
    return m.each(found, lambda option: m.operation(otherwise) if option is None else option)


def call(m: Machine, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Inside an operation."""
    m.outside.meets_numpy = True
    if held.is_numpy(owner := getattr(function, "__self__", None)):
        function, args = getattr(type(owner), function.__name__), (owner, *args)
    args, kwargs = concrete_arguments(m, args, kwargs)
    name = getattr(function, "__name__", "")
    if (place := output_place(function, args, kwargs)) is not None:
        return write(m, function, args, kwargs, place)
    if args and (found := _protocol(m, name, args, kwargs)) is not MISSING:
        return found
    if function is np.copy and len(args) == 1 and not kwargs:  # Unlike the method, it keeps the order of the axes.
        return call(m, np.array, args, kwargs)
    view = None
    if name in lowered.REARRANGEMENTS:
        view = lowered.rearrangement(m, name, args, kwargs)
    elif name in lowered.SPLITS:
        view = lowered.split(m, name, args, kwargs)
    elif name in ("__getitem__", "getitem"):
        view = lowered.item(m, *args)
    return _first(m, view, lambda: _computed(m, function, name, args, kwargs))


def concrete_arguments(m: Machine, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return [_concrete(m, arg) for arg in args], {key: _concrete(m, arg) for key, arg in kwargs.items()}


def _concrete(m: Machine, value: Any) -> Any:
    value = m.concrete(value)
    if type(value) is Array:
        return value if (own := held.tensor(m, value)) is value.parts[0] else Array(own, label=value.label)
    if type(value) is list:
        lists.contents(m, value)  # Each of its lengths is a path of its own.
    return tuple(_concrete(m, part) for part in value) if type(value) is tuple else value


def _computed(m: Machine, function: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    trial = foreign.Call(m, function, args, kwargs)
    trial.require_no_gradients()
    if trial.writes:
        return write(m, function, args, kwargs, trial.written_place())
    if (isinstance(function, np.ufunc) or name.strip("_") in _UFUNC_NAMES) and not kwargs:
        found = lowered.ufunc(m, _UFUNC_NAMES.get(name.strip("_"), name), args, trial)
    elif name in _CONVERSIONS and kwargs.keys() <= {"dtype", "copy"}:
        found = lowered.conversion(m, name, args, trial)
    else:
        found = lowered.reduction(m, name, args, kwargs, trial)
    return _first(m, found, trial.emit)


def _protocol(m: Machine, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Questions about a value, and the ways back to Python's numbers and text."""
    value = args[0]
    if (
        name in ("shape", "ndim", "size")
        and len(args) == 1
        and not kwargs
        and (type(value) is Array or is_tensor(value))
    ):
        return attributes.get(m, value, name) if type(value) is Array or name != "size" else MISSING
    if name == "isscalar":
        return is_number(value) or held.is_scalar(value) or class_of(value) is str
    if type(value) is not Array:
        return MISSING
    if name in ("__format__", "__str__", "__repr__"):
        return text.formatted(m, value, {"__str__": "s", "__repr__": "r"}.get(name, ""), *args[1:])
    if name == "__hash__":
        return calls.call(m, hash, (held.number(m, value),))
    own = held.tensor(m, value)
    if len(args) > 1 or kwargs or own.dtype.is_complex:
        return MISSING
    if name == "__iter__":
        return iteration.iterator(m, value)
    if name in ("__len__", "tolist"):
        return calls.call(m, getattr(torch.Tensor, name), (own,))
    if own.rank or (name == "__index__" and not own.dtype.is_integer):
        return MISSING
    kind = {"__int__": int, "__index__": int, "__float__": float, "__bool__": bool, "item": None}.get(name, MISSING)
    number = MISSING if kind is MISSING else held.number(m, held.scalar(own))
    return number if kind in (None, MISSING) else calls.call(m, kind, (number,))


def attribute(m: Machine, value: Array, name: str) -> Any:
    own = held.tensor(m, value)
    if name == "shape":
        return tuple(map(ops.known, own.shape))
    if name in ("size", "nbytes"):
        return calls.call(m, torch.Tensor.numel, (own,)) * (own.dtype.numpy.itemsize if name == "nbytes" else 1)
    if name == "T" and not held.is_scalar(value):
        return call(m, np.transpose, (value,), {})
    facts = {"ndim": own.rank, "dtype": own.dtype.numpy, "itemsize": own.dtype.numpy.itemsize, "__class__": value.label}
    found = facts.get(name, getattr(value.label, name, MISSING))
    if name in facts or found is MISSING:
        return found
    if name == "real" and not own.dtype.is_complex:
        return value
    if not callable(found):
        raise Refusal(f"`{name}` of a NumPy array that is made at run time is not supported")
    return Method(found, value)


def identical(m: Machine, left: Array, right: Array) -> bool:
    """`left is right`. Each input has a tensor of its own, even if two are one array."""
    pair = held.tensor(m, left), held.tensor(m, right)
    if pair[0] is not pair[1] and all(x in m.outside.by_value for x in pair):
        raise Refusal("whether two NumPy arrays from outside the call are one object is not known", "keep a flag")
    return m.identities.identical(*pair)


def meet(m: Machine, left: Any, right: Any, in_place: bool = False) -> bool:
    """Whether NumPy carries out an operator on these operands, and not at capture time."""
    if in_place and class_of(left) is np.ndarray:
        return True
    if m.plan.numpy is NumPy.CONSTANTS:
        return False
    return any(
        (
            type(a) is Array
            and (held.is_numpy(b) or is_number(b) or is_tensor(b) or isinstance(b, (tuple, list, complex, int, float)))
        )
        or (held.is_numpy(a) and type(b) is Value and b.is_scalar)
        or (type(a) is np.ndarray and isinstance(b, (tuple, list)))
        for a, b in ((left, right), (right, left))
    )


def operate(m: Machine, name: str, left: Any, right: Any, in_place: bool, again: Callable[[Any, Any], Any]) -> Any:
    """A binary operator. Beside a tensor, or as a count of repeats, a scalar goes `again` as a Python number."""
    left, right = _concrete(m, left), _concrete(m, right)
    function = getattr(operator, f"__{name}__")
    if in_place and class_of(left) is np.ndarray:
        return _update(m, name, left, right)
    wants_number = any(is_tensor(x) or (name == "mul" and isinstance(x, (tuple, list))) for x in (left, right))
    if wants_number and any(map(held.is_scalar, (left, right))):
        convert = held.as_scalar_argument if is_tensor(left) or is_tensor(right) else held.number
        return again(convert(m, left), convert(m, right))
    found = constants.compute(m, function, (left, right), {})
    return call(m, function, (left, right), {}) if found is MISSING else found


def _update(m: Machine, name: str, target: Any, operand: Any) -> Any:
    """`target += operand`."""
    own, function = held.writable(m, target), getattr(operator, f"__i{name}__")
    foreign.Call(m, _on_a_copy(function, 0), (target, operand), {})  # It raises if the result cannot be cast back.
    result = call(m, getattr(operator, f"__{name}__"), (target, operand), {})
    calls.call(m, prelude.assign, (own, held.tensor(m, result)))
    return target


def _on_a_copy(function: Callable[..., Any], place: int | str) -> Callable[..., Any]:
    """The function, made to give the new contents of the argument that it would write."""

    @functools.wraps(function, assigned=("__name__",), updated=())
    def changed(*args: Any, **kwargs: Any) -> Any:
        given: Any = dict(enumerate(args)) | kwargs
        given[place] = given[place].copy()
        function(*(given[at] for at in range(len(args))), **{key: given[key] for key in kwargs})
        return given[place]

    return changed


def write(m: Machine, function: Any, args: Sequence[Any], kwargs: dict[str, Any], place: Any) -> Any:
    """A call that writes the argument at this position or keyword. Gives that argument."""
    args, kwargs = concrete_arguments(m, args, kwargs)
    target = kwargs[place] if type(place) is str else args[place]
    own = held.writable(m, target)
    if function is not np.ndarray.__setitem__ or not lowered.set_item(m, own, *args[1:]):
        result = foreign.Call(m, _on_a_copy(function, place), args, kwargs).emit()
        calls.call(m, torch.Tensor.copy_, (own, held.tensor(m, result)))
    return target


def _writer(function: Any, place: int) -> None:
    @builtin(function)
    def model(m: Machine, *args: Any, **kwargs: Any) -> Any:
        if len(args) <= place:
            return DECLINED
        write(m, function, args, kwargs, place)


for _function in (np.copyto, np.put, np.putmask, np.place, np.fill_diagonal, np.put_along_axis):
    _writer(_function, 0)
for _name in ("__setitem__", "fill", "sort", "partition", "put"):
    _writer(getattr(np.ndarray, _name), 0)
_writer(np.ufunc.at, 1)
builtin(np.empty)(lambda m, *args, **kwargs: calls.call(m, np.zeros, args, kwargs))
builtin(np.empty_like)(lambda m, *args, **kwargs: calls.call(m, np.zeros_like, args, kwargs))
for _method in (np.ufunc.reduce, np.ufunc.accumulate, np.ufunc.outer):
    builtin(_method)(lambda m, *args, _method=_method, **kwargs: constants.compute(m, _method, args, kwargs, True))


@builtin(prelude.swap_error_settings)
def _swap_error_settings(m: Machine, settings: Any) -> Any:
    old = m.heap.read(m.ambient, "NumPy error")
    m.heap.write(m.ambient, "NumPy error", settings)
    return old


@builtin(torch.Tensor.numpy)
def _numpy(m: Machine, x: Any, *, force: bool = False) -> Array:
    x = m.concrete(x)
    if x.dtype is DType.bfloat16 or (x.device != "cpu" and not force):
        m.throw(TypeError, f"can't convert a {x.dtype} tensor on {x.device} to numpy")
    if not force and autograd.records(m) and m.decide(leaves.requires_grad(m, x)):
        m.throw(RuntimeError, "Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy() instead.")
    return held.array(calls.call(m, torch.Tensor.cpu, (ops.detach(x),)))


@builtin(np.asarray, torch.Tensor.__array__)
def _as_array(m: Machine, x: Any) -> Any:
    return _numpy(m, x) if is_tensor(m.concrete(x)) else DECLINED


def _is_array_shape(shape: abstract.AbstractValue) -> bool:
    if isinstance(shape, abstract.Same):
        return isinstance(shape.value, np.generic)
    return isinstance(shape, abstract.Parts) and type(shape.kind) is tuple and shape.kind[0] is Array


def _holds_arrays(m: Machine, value: Any) -> bool:
    value = m.concrete(value)
    if isinstance(value, lists.BOTH) and type(found := lists.contents(m, value)) is Rows:
        return any(map(_is_array_shape, abstract.walk(found.item)))
    items = lists.static_items(m, value) if isinstance(value, lists.BOTH) else value if isinstance(value, tuple) else ()
    return type(value) is Array or any(_holds_arrays(m, item) for item in items)


def tensor_from(m: Machine, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`torch.tensor(data)` and its like, or MISSING if the data, which comes first, holds no `Array`."""
    place = int(bool(args) and is_tensor(args[0]) and isinstance(function, types.MethodDescriptorType))
    if len(args) <= place or not _holds_arrays(m, args[place]):
        return MISSING
    data = m.concrete(args[place])
    if type(data) is not Array:
        flag, args = kwargs.get("requires_grad", False), list(args)
        args[place] = calls.call(m, list, (data,)) if isinstance(data, collections.deque) else data
        made = foreign.Call(m, function, args, {k: v for k, v in kwargs.items() if k != "requires_grad"}).emit()
        return m.each(made, lambda x: leaves.new_leaf(m, x)) if flag else made
    own = ops.detach(held.tensor(m, data))
    if held.is_scalar(data) and (isinstance(function, type) or function is torch.Tensor.new):
        return MISSING  # It is a size.
    own = ops.clone(own) if held.is_scalar(data) else own
    if function is torch.from_numpy:
        return own if data.label is np.ndarray else m.throw(TypeError, "expected np.ndarray")
    if isinstance(function, type) or function is torch.Tensor.new:  # They share memory if the dtype is right.
        empty = calls.call(m, function, args[:place])
        return calls.call(m, torch.Tensor.to, (own, empty))
    return calls.call(m, function, (*args[:place], own, *args[place + 1 :]), kwargs)
