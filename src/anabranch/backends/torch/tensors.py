"""The few things that a call does to its tensors, for PyTorch. `execution.arrays` has the same for NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anabranch.backends.torch import other_tools, tape  # noqa: F401
from anabranch.errors import InputError
from anabranch.ir import TensorType
from anabranch.ir.interface.arrays import to_array
from anabranch.ir.interface.nested import leaves, mapped
from anabranch.torchlib import private

strides, address, is_contiguous, contiguous = Tensor.stride, Tensor.data_ptr, Tensor.is_contiguous, Tensor.contiguous
permuted, records_gradients, version = Tensor.permute, torch.is_grad_enabled, private.version


def on_array(function: Callable[[Tensor], Tensor], array: np.ndarray) -> np.ndarray:
    return to_array(function(torch.from_numpy(array)))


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


def laid_out(x: Tensor, steps: tuple[int, ...]) -> Tensor:
    """The tensor with these strides, in new memory unless it has them. It keeps its place in autograd's graph."""
    shape, have = x.shape, x.stride()
    if have == steps or 0 in shape:
        return x
    if 1 in shape and all(a == b or size == 1 for size, a, b in zip(shape, have, steps, strict=True)):
        return x
    made, source = x.new_empty_strided(shape, steps), x.detach() if x.requires_grad else x
    if 0 in steps:  # A repeat is written once.
        cut = tuple(slice(None if step else 1) for step in steps)
        made[cut] = source[cut]
    else:
        made.copy_(source)
    if not x.requires_grad:
        return made
    x = x if private.base_of(x) is None else x.clone()
    x.data = made
    return x


def view(x: Tensor, offset: int, shape: Sequence[int], steps: Sequence[int]) -> Tensor:
    """A view whose offset counts elements from the first of `x`."""
    return x.as_strided(shape, steps, x.storage_offset() + offset)


def with_history_of(alias: Tensor, computed: Tensor, detached: bool) -> Tensor:
    """The alias, unless that would lose the gradient of the tensor that the graph computed for it."""
    tape.stands_for(alias, computed)
    if detached and alias.requires_grad:
        alias = alias.detach()
    if computed.requires_grad and computed.is_leaf and computed is not alias:
        computed.data = alias
    return computed if computed.requires_grad and not alias.requires_grad and torch.is_grad_enabled() else alias


def lead_to_aliases(results: list[Any]) -> list[Any]:
    """The last step for the results of a call that records gradients."""
    led = {id(x): tape.lead_to_aliases(x) for x in leaves(results)}  # A tensor that is returned twice stays one.
    return mapped(lambda x: led[id(x)], results)


def unrecorded_view(x: Tensor) -> Tensor:
    """The tensor as a view that was taken under `no_grad`, of one that requires grad."""
    with torch.no_grad():
        return x.detach().requires_grad_().view_as(x)


def _requires_grad(value: Any) -> bool:
    return value.requires_grad if isinstance(value, Tensor) else type(value) is list and any(map(_requires_grad, value))


def needs_gradient(inputs: Sequence[Any]) -> tuple[bool, ...] | None:
    """For each input, whether autograd is to reach it. None if there is no such input."""
    for x in inputs if torch.is_grad_enabled() else ():
        if x.requires_grad if type(x) is Tensor else _requires_grad(x):
            return tuple(map(_requires_grad, inputs))
    return None


def can_record() -> bool:
    return not torch.is_inference_mode_enabled()


def _root(x: Tensor) -> Tensor:
    base = private.base_of(x)
    return x if base is None else base


def is_negated(x: Tensor) -> bool:
    """Whether its memory holds the elements with the other sign."""
    return x.is_neg() or x.is_conj()


def _is_leaf(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled() and (x.is_leaf or _root(x).is_leaf)


def check_writable(x: Tensor, tracked: bool) -> None:
    if tracked and _is_leaf(x):
        raise RuntimeError(
            "a leaf Variable that requires grad, or a view of one, is being used in an in-place operation."
        )


def note_writes(written: list[Tensor]) -> None:
    """For tensors whose memory was changed without PyTorch."""
    torch.autograd.graph.increment_version(written)
    if any(map(Tensor.is_inference, written)) and not torch.is_inference_mode_enabled():
        raise RuntimeError("Inplace update to inference tensor outside InferenceMode is not allowed.")


def write_target(x: Tensor, tracked: bool) -> Tensor:
    """Where the writes of a differentiable run go. One that eager would refuse must not reach the tensor."""
    return clone(x) if tracked and _is_leaf(x) else x.detach()


class _Overwritten(torch.autograd.Function):
    """The history of `old.copy_(new)`, where the elements are there already."""

    @staticmethod
    def forward(ctx: Any, old: Tensor, new: Tensor) -> Tensor:
        ctx.mark_dirty(old)
        return old

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        return torch.zeros_like(gradient) if ctx.needs_input_grad[0] else None, gradient


def take_history(old: Tensor, new: Tensor) -> None:
    """After a tracked write, whose result the graph computed as `new`."""
    check_writable(old, True)
    if old.requires_grad or new.requires_grad:
        tape.stands_for(_Overwritten.apply(old, new), new)


def shared_base(members: Sequence[Tensor], low: int, high: int) -> Tensor:
    """The memory between two addresses, which these tensors cover, as a flat tensor with their history."""
    anchor = _root(members[0])
    if len({x.untyped_storage().data_ptr() for x in members}) > 1:
        raise InputError("arguments that overlap, while one is written, must be views of one tensor")
    if len({(x.is_neg(), x.is_conj()) for x in members}) > 1:
        raise InputError("a tensor overlaps a negative or conjugate view of it, and one of the two is written")
    kinds = {(x.dtype, x.is_neg(), x.is_conj()) for x in (anchor, members[0])}
    if len(kinds) > 1 or (members[0].is_leaf and members[0].requires_grad):
        anchor = members[0]
    if needs_gradient(members) and not all(x is anchor or (_root(x) is anchor and not x.is_leaf) for x in members):
        raise InputError("arguments that overlap, while one is written, must share their gradient history")
    return view(anchor, (low - anchor.data_ptr()) // anchor.itemsize, [(high - low) // anchor.itemsize], [1])
