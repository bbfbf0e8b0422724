"""`grad` and `value_and_grad`: plain PyTorch code, which capture interprets like the user's own."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from anabranch.capture import intrinsics

ArgumentNumbers = int | tuple[int, ...]


def grad(fn: Callable[..., Any], argnums: ArgumentNumbers = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the gradient of `fn`'s scalar result with respect to the arguments at `argnums`.

    As in `torch.func.grad`, those arguments may be nested tuples, lists and dicts of tensors, and with `has_aux`,
    `fn` returns `(result, aux)` and the new function `(gradient, aux)`. It is compiled on its first call.
    """
    _check(fn, argnums)

    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = differentiate(fn, argnums, has_aux, args, kwargs)
        return (found, value[1]) if has_aux else found

    return _compiling(gradient, argnums)


def value_and_grad(fn: Callable[..., Any], argnums: ArgumentNumbers = 0, has_aux: bool = False) -> Callable[..., Any]:
    """Like `grad`, but the new function gives `(result, gradient)`, or `((result, aux), gradient)` with `has_aux`."""
    _check(fn, argnums)

    def value_and_gradient(*args: Any, **kwargs: Any) -> Any:
        return differentiate(fn, argnums, has_aux, args, kwargs)

    return _compiling(value_and_gradient, argnums)


@dataclass(frozen=True)
class _Fixed:
    """A list whose length is part of the program. A plain list argument has a length known only at run time."""

    items: tuple[Any, ...]


def _check(fn: Any, argnums: Any) -> None:
    if not callable(fn):
        raise TypeError(f"a gradient is taken of a function, not of {type(fn).__name__}")
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    if not numbers or not all(type(number) is int for number in numbers):
        raise TypeError(f"argnums is an int or a tuple of at least one int, not {argnums!r}")


def argument_places(argnums: ArgumentNumbers, count: int) -> list[int]:
    places: list[int] = []
    for number in argnums if isinstance(argnums, tuple) else (argnums,):
        if not -count <= number < count:
            raise RuntimeError(f"argnums has {number}, but there are {count} positional arguments")
        if number % count in places:
            raise RuntimeError(f"argnums names argument {number % count} twice")
        places.append(number % count)
    return places


def map_tree(change: Callable[[Any], Any], tree: Any, fix_lists: bool = False) -> Any:
    if isinstance(tree, (list, _Fixed)):
        items = [map_tree(change, item, fix_lists) for item in (tree.items if isinstance(tree, _Fixed) else tree)]
        return _Fixed(tuple(items)) if fix_lists else items
    if isinstance(tree, tuple):
        items = [map_tree(change, item, fix_lists) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    if isinstance(tree, dict):
        changed = {key: map_tree(change, item, fix_lists) for key, item in tree.items()}
        return OrderedDict(changed) if isinstance(tree, OrderedDict) else changed
    return change(tree)


def _compiling(function: Callable[..., Any], argnums: ArgumentNumbers) -> Callable[..., Any]:
    compiled: list[Any] = []

    def call(*args: Any, **kwargs: Any) -> Any:
        if intrinsics.capturing():
            return function(*args, **kwargs)
        if not compiled:
            from anabranch.jit import jit

            compiled.append(jit(function))
        places = argument_places(argnums, len(args))
        fixed = [map_tree(lambda x: x, tree, True) if place in places else tree for place, tree in enumerate(args)]
        return compiled[0](*fixed, **kwargs)

    return call


def variable(x: Any) -> torch.Tensor:
    """`x` with its history, as a new input to differentiate by."""
    if not isinstance(x, torch.Tensor) or not (x.is_floating_point() or x.is_complex()):
        what = x.dtype if isinstance(x, torch.Tensor) else type(x).__name__
        raise TypeError(f"a gradient is taken with respect to floating-point tensors, not {what}")
    if intrinsics.capturing():
        return intrinsics.watch(x)
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


def detached(x: Any) -> Any:
    return x.detach() if isinstance(x, torch.Tensor) else x


def differentiate(fn: Any, argnums: ArgumentNumbers, has_aux: bool, args: Any, kwargs: Any) -> tuple[Any, Any]:
    places, arguments = argument_places(argnums, len(args)), list(args)
    variables: list[torch.Tensor] = []
    with torch.enable_grad():
        for place in places:
            arguments[place] = map_tree(variable, args[place])
        # `fn` may change the containers that it is given.
        inputs = map_tree(lambda x: x, tuple(arguments[place] for place in places))
        map_tree(variables.append, inputs)
        value = fn(*arguments, **kwargs)
        intrinsics.require_unwritten(tuple(variables))
        if has_aux and not (isinstance(value, tuple) and len(value) == 2):
            raise RuntimeError("with has_aux=True, the function must return a pair (result, aux)")
        result = value[0] if has_aux else value
        if not isinstance(result, torch.Tensor) or result.dim() != 0:
            raise RuntimeError("a gradient is taken of a function that returns a tensor with no dimensions")
        flat = list(_gradients(result, variables))
    found = map_tree(lambda x: flat.pop(0), inputs)
    pair = value, found if isinstance(argnums, tuple) else found[0]
    return pair if torch.is_grad_enabled() else map_tree(detached, pair)


def _gradients(result: torch.Tensor, variables: list[torch.Tensor]) -> Any:
    if not variables or not result.is_floating_point() or not (intrinsics.capturing() or result.requires_grad):
        return [torch.zeros_like(x) for x in variables]
    return torch.autograd.grad(result, variables, create_graph=True, materialize_grads=True)
