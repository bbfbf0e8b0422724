"""`torch.autograd.Function`: its context, and the steps around a user's `forward` and `backward`."""

from __future__ import annotations

from typing import Any

import torch

from anabranch.capture import intrinsics
from anabranch.errors import CaptureError

_BASE = torch.autograd.Function


def requires_grad(x: torch.Tensor, at_run_time: Any) -> bool:
    """`x.requires_grad`, or the flag where only a run can tell."""
    raise RuntimeError("`requires_grad` has a meaning only under capture")


class Context:
    """The `ctx` of a `torch.autograd.Function`. A program may add attributes, so it has only those of PyTorch's own."""

    def __init__(self, inputs: tuple[Any, ...]) -> None:
        self.__inputs = inputs  # For each argument, None or the operands of `requires_grad`.
        self.to_save: tuple[Any, ...] = ()
        self.non_differentiable: tuple[Any, ...] = ()
        self.dirty_tensors: tuple[Any, ...] = ()
        self.materialize_grads = True

    @property
    def needs_input_grad(self) -> tuple[bool, ...]:
        return tuple([x is not None and requires_grad(*x) for x in self.__inputs])

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self.to_save

    saved_variables = saved_tensors

    def save_for_backward(self, *tensors: Any) -> None:
        for x in tensors:
            if x is not None and not isinstance(x, torch.Tensor):
                raise TypeError(f"save_for_backward can only save variables, not {type(x).__name__}")
        self.to_save = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        pass

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.non_differentiable = tensors

    def mark_dirty(self, *tensors: Any) -> None:
        self.dirty_tensors = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materialize_grads = value


def has_setup(cls: Any) -> bool:
    return cls.setup_context is not _BASE.setup_context


def run_forward(cls: Any, inputs: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    context = Context(inputs)
    with torch.no_grad():
        if not has_setup(cls):
            return context, cls.forward(context, *args, **kwargs)
        result = cls.forward(*args, **kwargs)
        cls.setup_context(context, args, result)
    return context, result


def _both(context: Context, *gradients: Any) -> Any:
    raise RuntimeError("Implementing both 'backward' and 'vjp' for a custom Function is not allowed.")


def backward_of(cls: Any) -> tuple[Any, bool]:
    """The function, and whether it takes its gradients as one list."""
    found = cls.backward if cls.vjp is _BASE.vjp else cls.vjp if cls.backward is _BASE.backward else _both
    return found, hasattr(_BASE, "boxed_grads_call") and cls.boxed_grads_call


class _OnlyOnce(_BASE):
    """Gives its first `count` arguments, which depend on the others in a way that nobody knows."""

    @staticmethod
    def forward(context: Any, count: int, *values: Any) -> Any:
        return values[:count]

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise RuntimeError("trying to differentiate twice a function that was marked with @once_differentiable")


class Refusing(_BASE):
    """Gives its argument. A backward pass through it is a `CaptureError`."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, message: str) -> torch.Tensor:
        context.message = message
        return x

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        raise CaptureError(context.message)


def without_gradients(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch.no_grad():
        return function(*args, **kwargs)


def _as_tuple(found: Any) -> tuple[Any, ...]:
    return found if isinstance(found, tuple) else (found,)


def run_backward(
    function: Any, is_boxed: bool, is_once: bool, context: Context, cotangents: Any, outputs: Any, args: Any
) -> Any:
    """A gradient or None for each of `args`."""
    intrinsics.set_autocast(())
    pairs, zeros = zip(cotangents, outputs), context.materialize_grads  # noqa: B905
    given = [torch.zeros_like(y) if zeros and g is None and torch.is_tensor(y) else g for g, y in pairs]
    with torch.set_grad_enabled(not is_once):
        found = _as_tuple(function(context, given) if is_boxed else function(context, *given))
    if len(found) < len(args) or any([g is not None for g in found[len(args) :]]):  # noqa: C419
        raise RuntimeError(
            f"backward returned an incorrect number of gradients (expected {len(args)}, got {len(found)})"
        )
    for x, g in zip(args, found):  # noqa: B905
        if g is not None and not torch.is_tensor(x):
            raise RuntimeError("backward returned a gradient different than None for an input that was not a tensor")
        if g is not None and not torch.is_tensor(g):
            raise TypeError(f"expected Variable or None (got {type(g).__name__})")
    if is_once:
        return _OnlyOnce.apply(len(found), *[g if g is None else g.detach() for g in found], *given)
    return found
