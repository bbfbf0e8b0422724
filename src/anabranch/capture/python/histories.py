"""Gradients pass through an `ab.eager` function only from its arguments to its results.

Any other way would end at a copy and lose them, as for an argument that the function keeps, or a tensor that it finds
in the state. So a copy of a tensor with a history requires grad too, and a gradient that reaches it is an error.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, NoReturn

import torch

from anabranch.errors import CaptureError
from anabranch.torchlib import private

_DEAD_ENDS: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def refuse(leaf: torch.Tensor | None = None) -> NoReturn:
    raise CaptureError(
        "a gradient reaches a tensor that an `ab.eager` function has kept or read from the state, and would be lost\n"
        "hint: pass that tensor as an argument, and return what is computed from it"
    )


def make_dead_end(leaf: torch.Tensor) -> torch.Tensor:
    """The graph's own backward pass accumulates nothing, so it does not meet the hook."""
    if not is_dead_end(leaf):
        _DEAD_ENDS[id(leaf)] = leaf.requires_grad_()
        leaf.register_post_accumulate_grad_hook(refuse)
    return leaf


def is_dead_end(leaf: torch.Tensor | None) -> bool:
    return leaf is not None and _DEAD_ENDS.get(id(leaf)) is leaf


class _Barrier(torch.autograd.Function):
    """A copy that seems to come from each possible source, so that `torch.autograd.grad` by any of them meets it."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        refuse()


def copy_for_python(x: torch.Tensor, has_history: bool, inputs: Iterable[Any]) -> torch.Tensor:
    """`x` itself requires grad only if the graph will take the gradient of the call by it."""
    if not (has_history or x.requires_grad) or x.is_inference():
        return x.clone()
    with torch.inference_mode(False), torch.enable_grad():
        if x.requires_grad:
            return (make_dead_end(x) if x.is_leaf else x).clone()
        sources = (each for each in inputs if torch.is_tensor(each) and each.requires_grad)
        return _Barrier.apply(make_dead_end(x.detach()), *sources)


def require_no_hooks(name: str, copies: Iterable[torch.Tensor]) -> None:
    if any(private.has_hooks(x) or x.retains_grad for x in copies):
        raise CaptureError(
            f"`{name}` sets a hook or `retain_grad` on a tensor of the graph, and no gradient would reach it\n"
            "hint: return that tensor from the function, and go on with the result"
        )
