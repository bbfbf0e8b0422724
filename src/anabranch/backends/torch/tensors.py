"""The few things that a call does to its tensors, for PyTorch. `execution.arrays` has the same for NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anabranch.backends.torch import aliases, arguments, other_tools  # noqa: F401
from anabranch.backends.torch.histories import root
from anabranch.errors import InputError
from anabranch.ir import TensorType
from anabranch.ir.interface.arrays import to_array
from anabranch.torchlib import private

strides, address, is_contiguous, contiguous = Tensor.stride, Tensor.data_ptr, Tensor.is_contiguous, Tensor.contiguous
detached, records_gradients, version = Tensor.detach, torch.is_grad_enabled, private.version
without_repeats, stands_for = arguments.without_repeats, aliases.stands_for


def on_array(function: Callable[[Tensor], Tensor], array: np.ndarray) -> np.ndarray:
    return to_array(function(torch.from_numpy(array)))


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    view = x.permute(tuple(order))
    if torch.is_grad_enabled() and private.base_of(x) is not None:
        arguments.stand_in(view, [x])
    return view


def with_axes(x: Tensor, order: Sequence[int]) -> Tensor:
    """To autograd this is no view."""
    return x.permute(tuple(order)).detach()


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
    """The tensor with these strides, in new memory unless it has them."""
    shape, have = x.shape, x.stride()
    if have == steps or 0 in shape:
        return x
    if 1 in shape and all(a == b or size == 1 for size, a, b in zip(shape, have, steps, strict=True)):
        return x
    made, cut = x.new_empty_strided(shape, steps), tuple(slice(None if step else 1) for step in steps)
    if 0 in steps:  # A repeat is written once.
        made[cut] = x[cut]
    else:
        made.copy_(x)
    return made


def view(x: Tensor, offset: int, shape: Sequence[int], steps: Sequence[int]) -> Tensor:
    """A view whose offset counts elements from the first of `x`."""
    return x.as_strided(shape, steps, x.storage_offset() + offset)


def unrecorded_view(x: Tensor) -> Tensor:
    """The tensor as a view that was taken under `no_grad`, of one that requires grad."""
    with torch.no_grad():
        return x.detach().requires_grad_().view_as(x)


def _requires_grad(value: Any) -> bool:
    return value.requires_grad if isinstance(value, Tensor) else type(value) is list and any(map(_requires_grad, value))


def needs_gradient(inputs: Sequence[Any]) -> tuple[bool, ...] | None:
    """For each input, whether autograd is to reach it. None if there is no such input."""
    if not torch.is_grad_enabled():
        return None
    wanted = [x.requires_grad if isinstance(x, Tensor) else _requires_grad(x) for x in inputs]
    return tuple(wanted) if True in wanted else None


def can_record() -> bool:
    return not torch.is_inference_mode_enabled()


def is_negated(x: Tensor) -> bool:
    """Whether its memory holds the elements with the other sign."""
    return x.is_neg() or x.is_conj()


def note_writes(written: list[Tensor]) -> None:
    """For tensors whose memory was changed without PyTorch."""
    torch.autograd.graph.increment_version(written)
    if any(map(Tensor.is_inference, written)) and not torch.is_inference_mode_enabled():
        raise RuntimeError("Inplace update to inference tensor outside InferenceMode is not allowed.")


def _holds(x: Tensor, low: int, high: int) -> bool:
    storage = x.untyped_storage()
    return storage.data_ptr() <= low and high <= storage.data_ptr() + storage.nbytes()


def shared_base(members: Sequence[Tensor], low: int, high: int) -> Tensor:
    """The memory between two addresses, which these tensors cover, as a flat tensor with their history."""
    members = sorted(members, key=lambda x: not _holds(x, low, high))  # Views of a NumPy array have their own storages.
    anchor = root(members[0])
    if not _holds(anchor, low, high):
        raise InputError("arguments that overlap, while one is written, must be views of one tensor")
    if len({(x.is_neg(), x.is_conj()) for x in members}) > 1:
        raise InputError("a tensor overlaps a negative or conjugate view of it, and one of the two is written")
    kinds = {(x.dtype, x.is_neg(), x.is_conj()) for x in (anchor, members[0])}
    if len(kinds) > 1 or (members[0].is_leaf and members[0].requires_grad):
        anchor = members[0]
    if needs_gradient(members) and not all(x is anchor or (root(x) is anchor and not x.is_leaf) for x in members):
        raise InputError(
            "tensors that overlap, while one is written, must share their gradient history\n"
            "hint: write to the tensor itself under `torch.no_grad()`, and not to a detached alias of it"
        )
    flat = view(anchor, (low - anchor.data_ptr()) // anchor.itemsize, [(high - low) // anchor.itemsize], [1])
    if torch.is_grad_enabled():
        arguments.pool(flat, members)
    return flat
