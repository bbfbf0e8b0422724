"""Gives tensors that exist already a place in autograd's graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from anabranch.torchlib import private


class CompiledAlias(torch.autograd.Function):
    """Passes a gradient on as it is. The target comes in a list, or autograd would give back a view of it."""

    @staticmethod
    def forward(ctx: Any, target: list[Tensor], source: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return target[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, Tensor | None]:
        return None, gradient


private.note_hooks(CompiledAlias, "has_hooks")


class CompiledWrite(torch.autograd.Function):
    """The history of `old.copy_(new)`, where the elements are there already."""

    @staticmethod
    def forward(ctx: Any, old: Tensor, new: Tensor) -> Tensor:
        ctx.mark_dirty(old)
        return old

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        return torch.zeros_like(gradient) if ctx.needs_input_grad[0] else None, gradient


def root(x: Tensor) -> Tensor:
    base = private.base_of(x)
    return x if base is None else base


def repeats(x: Tensor) -> bool:
    """Whether several of its elements may lie in one place, as after `expand` or `unfold`."""
    span = 1
    for step, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and step < span:
            return True
        span += (size - 1) * step
    return False


def give_history(target: Tensor, source: Tensor) -> None:
    """The target gets a history that leads to the source, which has the same elements."""
    CompiledAlias.apply([target], source)
    if private.base_of(target) is not None:
        private.allow_writes_to_view(target)


def give_history_of_parts(whole: Tensor, parts: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Each part is a view that lies within the dense `whole`, and a tensor that has the history for it."""
    joined = whole.clone()
    for view, x in parts:
        window = view.shape, view.stride(), view.storage_offset() - whole.storage_offset()
        if repeats(view):  # One element stands for each place.
            places = torch.arange(whole.numel(), device=x.device).as_strided(*window).flatten()
            numbers = torch.arange(len(places), device=x.device)
            chosen = numbers.new_zeros(whole.numel()).scatter_(0, places, numbers)[places] == numbers
            joined.as_strided([whole.numel()], [1])[places[chosen]] = x.flatten()[chosen]
        else:
            joined.as_strided(*window)[...] = x
    give_history(whole, joined)


def drop_histories(written: Iterable[Tensor]) -> None:
    """For arguments that were overwritten with something that has none."""
    for x in written:
        if x.requires_grad:
            CompiledWrite.apply(x, x.detach())


def renew(tensors: Iterable[Tensor]) -> None:
    """A view gets a new node only when that is asked for. Until then PyTorch takes it for a leaf, or crashes."""
    for x in tensors:
        _ = x.grad_fn
