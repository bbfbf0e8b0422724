"""The few things that a call does to its tensors, for PyTorch. `execution.arrays` has the same for NumPy."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anabranch.errors import InputError
from anabranch.ir import DType, TensorType
from anabranch.torchlib import private

strides, address, is_contiguous, contiguous = Tensor.stride, Tensor.data_ptr, Tensor.is_contiguous, Tensor.contiguous


def from_numpy(value: Any, type_: Any) -> Any:
    """A tensor, or lists of them, that shares the array's memory where it can. Nothing may write to it."""
    if isinstance(value, list):
        return [from_numpy(item, type_.item) for item in value]
    if not isinstance(value, np.ndarray):
        return value
    if not value.flags.aligned or any(stride < 0 or stride % value.itemsize for stride in value.strides):
        value = value.copy()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That the array is read-only.
        tensor = torch.from_numpy(value)
    return (tensor.view(torch.bfloat16) if type_.dtype is DType.bfloat16 else tensor).to(type_.device)


def to_numpy(value: Any) -> Any:
    if isinstance(value, list):
        return [to_numpy(item) for item in value]
    if not isinstance(value, Tensor):
        return value
    return (value.view(torch.uint16) if value.dtype is torch.bfloat16 else value).numpy(force=True)


def clone(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


def span(x: Tensor) -> tuple[int, int]:
    """The addresses of the first byte, and after the last."""
    low = x.data_ptr()
    if x.is_contiguous():
        return low, low + x.nbytes
    return low, low + x.itemsize * (1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)))


def zeros(type_: TensorType) -> Tensor:
    return torch.zeros(type_.shape, dtype=getattr(torch, type_.dtype.name), device=type_.device)


def blank(like: Tensor, count: int) -> Tensor:
    return like.new_zeros(count)


def view(x: Tensor, offset: int, shape: Sequence[int], steps: Sequence[int]) -> Tensor:
    """A view whose offset counts elements from the first of `x`."""
    return x.as_strided(shape, steps, x.storage_offset() + offset)


def with_history_of(alias: Tensor, computed: Tensor, detached: bool) -> Tensor:
    """The alias, unless that would lose the gradient of the tensor that the graph computed for it."""
    if detached and alias.requires_grad and torch.is_grad_enabled():
        alias = alias.detach()
    return computed if computed.requires_grad and not alias.requires_grad and torch.is_grad_enabled() else alias


def _requires_grad(value: Any) -> bool:
    return value.requires_grad if isinstance(value, Tensor) else type(value) is list and any(map(_requires_grad, value))


def needs_gradient(inputs: Sequence[Any]) -> tuple[bool, ...] | None:
    """For each input, whether autograd is to reach it. None if there is no such input."""
    for x in inputs if torch.is_grad_enabled() else ():
        if x.requires_grad if type(x) is Tensor else _requires_grad(x):
            return tuple(map(_requires_grad, inputs))
    return None


def _root(x: Tensor) -> Tensor:
    base = private.base_of(x)
    return x if base is None else base


def check_writable(x: Tensor, tracked: bool) -> None:
    if tracked and x.requires_grad and torch.is_grad_enabled() and (x.is_leaf or _root(x).is_leaf):
        raise RuntimeError(
            "a leaf Variable that requires grad, or a view of one, is being used in an in-place operation."
        )


def _bits(x: Tensor) -> Tensor:
    return clone(x).view(-1).view(torch.uint8)


def write(old: Tensor, new: Tensor, tracked: bool, certain: bool) -> None:
    """`old.copy_(new)`. Equal elements after a write that is not certain are taken to mean that there was none."""
    leaf = old.requires_grad and (old.is_leaf or _root(old).is_leaf)
    if not certain and old.is_cpu and (leaf or not (tracked and new.requires_grad)):
        # `equal` is quick to find a difference, but blind to the sign of zero and wary of NaN.
        if (leaf or torch.equal(old, new)) and torch.equal(_bits(old), _bits(new)):
            return
    if tracked or not (old.requires_grad or new.requires_grad):
        old.copy_(new)
    else:
        old.detach().copy_(new.detach())


def shared_base(members: Sequence[Tensor], low: int, high: int) -> Tensor:
    """The memory between two addresses, which these tensors cover, as a flat tensor with their history."""
    anchor = _root(members[0])
    if len({x.untyped_storage().data_ptr() for x in members}) > 1:
        raise InputError("arguments that overlap, while one is written, must be views of one tensor")
    if anchor.dtype is not members[0].dtype or (members[0].is_leaf and members[0].requires_grad):
        anchor = members[0]
    if needs_gradient(members) and not all(x is anchor or (_root(x) is anchor and not x.is_leaf) for x in members):
        raise InputError("arguments that overlap, while one is written, must share their gradient history")
    return view(anchor, (low - anchor.data_ptr()) // anchor.itemsize, [(high - low) // anchor.itemsize], [1])
