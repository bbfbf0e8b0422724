"""Between `Array`s, their tensors, and the NumPy values that are known at capture time."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from anabranch import torchlib
from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.signals import Refusal, Restart
from anabranch.capture.interpreter.values import Array, class_of
from anabranch.capture.plan import NumPy
from anabranch.capture.pytorch.identity import written_values
from anabranch.ir import DType, Value, ops
from anabranch.ir.interface import ndarrays
from anabranch.ir.interface.nested import leaves

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


def is_numpy(value: Any) -> bool:
    return isinstance(value, (Array, np.ndarray, np.generic))


def is_scalar(value: Any) -> bool:
    return type(value) is Array and value.label is not np.ndarray


def array(tensor: Value) -> Array:
    return Array(tensor, label=np.ndarray)


def scalar(tensor: Value) -> Array:
    """The tensor has no axes, and nothing writes to it."""
    return Array(tensor, label=tensor.dtype.numpy.type)


def tensor(m: Machine, value: Any) -> Value:
    """The tensor for an `Array`, a NumPy constant or a Python number. Call it inside an operation."""
    if type(value) is Array:
        return m.concrete(value.parts[0])
    if isinstance(value, (np.ndarray, np.generic)):
        made = torchlib.constant(torch.from_numpy(np.array(value)))
        return made if isinstance(value, np.generic) else ops.arranged(made, rule="parted")
    return ops.full(value, dtype=torchlib.to_dtype(ops.kind_of(value)), device="cpu")


def number(m: Machine, value: Any) -> Any:
    """The Python number for a NumPy scalar. An int that was made of a size keeps the facts about it."""
    if not is_scalar(value):
        return value
    own = tensor(m, value)
    if own.dtype is DType.int64 and (node := own.made_by(ops.full)) and ops.kind_of(node.operands[0]) is int:
        return ops.known(node.operands[0])
    return calls.call(m, torch.Tensor.item, (own,))


def as_scalar_argument(m: Machine, value: Any) -> Any:
    """The Python number that PyTorch takes a NumPy scalar for. That of a bool is a float."""
    is_bool = class_of(value) is np.bool_
    value = value.item() if isinstance(value, np.generic) and value.dtype.kind in "biuf" else number(m, value)
    return calls.call(m, float, (value,)) if is_bool else value


def is_needed(m: Machine, value: Any) -> bool:
    """Whether the plan wants the graph to hold this new constant."""
    m.outside.meets_numpy |= isinstance(value, (np.ndarray, np.generic))
    kinds = np.ndarray, np.number if m.plan.numpy is NumPy.INTEGERS else np.floating
    return m.plan.numpy.holds_all_arrays and ndarrays.fits(value) and isinstance(value, kinds)


def copy_of(value: Any) -> Array:
    made = ops.clone(torchlib.constant(torch.from_numpy(np.array(value))))
    return array(made) if type(value) is np.ndarray else scalar(made)


def of_constant(m: Machine, value: Any) -> Array:
    """A view of an array that the graph does not hold, such as a field of records, can only be read."""
    is_view = any(np.may_share_memory(value, other) for other in m.outside.constant_arrays)
    return array(tensor(m, value)) if is_view else copy_of(value)


def require_constants_unchanged(m: Machine) -> None:
    """At the end: an array that counts as a constant may lie in the memory of an input."""
    if not m.outside.constant_arrays:
        return

    def is_met(x: Any) -> bool:
        if not isinstance(x, torch.Tensor) or not x.is_cpu or not x.numel():
            return False
        storage = x.untyped_storage()  # `x.numpy()` would forbid resizing it.
        memory = np.asarray((ctypes.c_byte * storage.nbytes()).from_address(storage.data_ptr()))
        return any(np.may_share_memory(memory, each) for each in m.outside.constant_arrays)

    shared = [given for given in m.outside.inputs if any(map(is_met, leaves(given.example)))]
    if not shared:
        return
    written = written_values(m.module)
    for given in (given for given in shared if given.value in written):
        prefer(m, NumPy.VALUES)
        raise Refusal(
            f"`{given.source.label}` is written, and the program reads a NumPy view of it that the graph does not hold",
            "make that view inside the call",
        )


def prefer(m: Machine, way: NumPy) -> None:
    """Start again in this way, unless it has failed before."""
    if m.plan.numpy is NumPy.MIXED and way not in m.plan.failed_numpy:
        m.plan.numpy, m.plan.has_stale_state = way, True  # The state so far has constants for arrays.
        raise Restart


def writable(m: Machine, target: Any) -> Value:
    """The tensor of an array that is written. Any constant might be another name for it, so there must be none."""
    prefer(m, NumPy.VALUES)
    if type(target) is not Array or not m.plan.numpy.holds_all_arrays:
        raise Refusal(
            "this NumPy array is written in place, and the graph does not hold it",
            "use a writable array of numbers without negative strides, or a tensor",
        )
    return tensor(m, target)
