"""Between `Array`s, their tensors, and the NumPy values that are known at capture time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from anabranch import torchlib
from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.signals import Refusal, Restart
from anabranch.capture.interpreter.values import Array
from anabranch.capture.plan import NumPy
from anabranch.ir import DType, Value, ops
from anabranch.ir.interface import ndarrays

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
        made = torchlib.constant(torch.from_numpy(np.array(value, order="C")))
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


def is_needed(m: Machine, value: Any) -> bool:
    """Whether the plan wants the graph to hold this new constant. Ints are left for axes and sizes."""
    m.outside.meets_numpy |= isinstance(value, (np.ndarray, np.generic))
    return m.plan.numpy is NumPy.VALUES and ndarrays.fits(value) and isinstance(value, (np.ndarray, np.floating))


def copy_of(value: Any) -> Array:
    made = ops.clone(torchlib.constant(torch.from_numpy(np.array(value, order="C"))))
    return array(made) if type(value) is np.ndarray else scalar(made)


def prefer(m: Machine, way: NumPy) -> None:
    """Start again in this way, unless it has failed before."""
    if m.plan.numpy is NumPy.MIXED and way not in m.plan.failed_numpy:
        m.plan.numpy = way
        raise Restart


def writable(m: Machine, target: Any) -> Value:
    """The tensor of an array that is written. Any constant might be another name for it, so there must be none."""
    prefer(m, NumPy.VALUES)
    if type(target) is not Array or m.plan.numpy is not NumPy.VALUES:
        raise Refusal(
            "this NumPy array is written in place, and the graph does not hold it",
            "use a writable array of numbers without negative strides, or a tensor",
        )
    return tensor(m, target)
