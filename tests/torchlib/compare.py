"""Runs one call eagerly and compiled, and says how the two compare."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.utils import _pytree as pytree

import anabranch as ab
from anabranch.errors import BackendError, CaptureError
from anabranch.torchlib import fallback


class Status(enum.IntEnum):
    """From best to worst."""

    graph = 0
    opaque = 1
    refused = 2
    error_type = 3  # Both raise, with different classes.
    wrong = 4
    crash = 5


@dataclass
class Outcome:
    status: Status
    detail: str = ""


@dataclass(frozen=True)
class Options:
    backend: str = "torch"
    grad: bool = False
    numbers: bool = False  # Pass ints and floats as arguments, which makes them run-time values.
    autocast: bool = False
    values: bool = True  # False where the elements of the result are unspecified.
    tolerance: float = 1e-4


@dataclass(frozen=True)
class Slot:
    place: int


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def replace(tree: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(tree, kind):
        return change(tree)
    if type(tree) in (list, tuple):
        return type(tree)([replace(item, kind, change) for item in tree])
    if type(tree) is dict:
        return {key: replace(item, kind, change) for key, item in tree.items()}
    return tree


def duplicate(x: torch.Tensor) -> torch.Tensor:
    """A leaf with the same elements and strides."""
    if x.layout is not torch.strided:
        return x
    whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage().clone())
    return whole.as_strided(x.shape, x.stride(), x.storage_offset()).detach().requires_grad_(x.requires_grad)


def flatten_call(function: Any, args: Any, kwargs: Any, numbers: bool) -> tuple[Callable[..., Any], list[Any]]:
    """A function of the tensors (and numbers) of a call. Their sizes are then known only at run time."""
    leaves: list[Any] = []

    def to_slot(leaf: Any) -> Slot:
        leaves.append(leaf)
        return Slot(len(leaves) - 1)

    template = replace((tuple(args), dict(kwargs)), (torch.Tensor, int, float) if numbers else torch.Tensor, to_slot)

    def run(*given: Any) -> Any:
        args, kwargs = replace(template, Slot, lambda slot: given[slot.place])
        return function(*args, **kwargs)

    return run, leaves


def require_same(got: Any, want: Any, options: Options) -> None:
    if isinstance(want, torch.Tensor):
        assert isinstance(got, torch.Tensor), f"{type(got).__name__}, not a tensor"
        assert (got.dtype, got.shape) == (want.dtype, want.shape), f"{got.dtype} {got.shape}: {want.dtype} {want.shape}"
        if options.values:
            inexact = want.is_floating_point() or want.is_complex()
            bound = max(options.tolerance, 4 * torch.finfo(want.dtype).eps) if inexact else 0
            finite = want.detach().nan_to_num(0, 0, 0).abs() if inexact and want.layout is torch.strided else None
            scale = max(1.0, float(finite.mean(dtype=torch.float64))) if finite is not None and want.numel() else 1.0
            torch.testing.assert_close(got, want, rtol=bound, atol=bound * min(scale, 100), equal_nan=True)
    elif isinstance(want, (tuple, list)):
        assert type(got) is type(want) and len(got) == len(want), f"{got!r}, not {want!r}"
        for pair in zip(got, want, strict=True):
            require_same(*pair, options)
    else:
        assert type(got) is type(want), f"{got!r}, not {want!r}"
        assert got == want or (isinstance(want, float) and (abs(got - want) < 1e-6 or want != want)), f"{got} {want}"


def aliasing(result: Any, inputs: list[Any]) -> list[list[bool]]:
    """Which results share memory with which inputs. Without elements there is nothing to observe."""
    dense = [[x for x in tensors_in(tree) if x.layout is torch.strided and x.numel()] for tree in (result, inputs)]
    return [[torch._C._is_alias_of(y, x) for x in dense[1]] for y in dense[0]]


def gradients(result: Any, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Of a fixed random weighting of the results. A missing gradient counts as zeros."""
    wanted = [x for x in inputs if x.requires_grad]
    outputs = [y for y in tensors_in(result) if y.is_floating_point() and y.layout is torch.strided]
    weights = [torch.randn(y.shape, generator=torch.Generator().manual_seed(at)).to(y) for at, y in enumerate(outputs)]
    pairs = [pair for pair in zip(outputs, weights, strict=True) if pair[0].requires_grad]
    if not pairs or not wanted:
        return [torch.zeros_like(x) for x in wanted]
    outputs, weights = zip(*pairs, strict=True)
    return list(torch.autograd.grad(outputs, wanted, weights, materialize_grads=True))


def observe(run: Callable[..., Any], leaves: list[Any], options: Options, state: list[torch.Tensor]) -> dict[str, Any]:
    inputs = replace(leaves, torch.Tensor, duplicate)
    torch.manual_seed(0)
    with torch.set_grad_enabled(options.grad), torch.autocast("cpu", enabled=options.autocast):
        result = run(*inputs)
    seen = {"result": result, "inputs": tensors_in(inputs), "state": state, "aliasing": aliasing(result, inputs)}
    if options.grad:
        seen["gradients"] = gradients(result, tensors_in(inputs) + state)
    return seen


def compare(function: Any, args: Any, kwargs: Any, options: Options, twin: Any = None) -> Outcome:
    """`twin` is an equal copy of `function`, if that is a module, for the eager call."""
    run, leaves = flatten_call(function, args, kwargs, options.numbers)
    eager, _ = flatten_call(twin or function, args, kwargs, options.numbers)
    states = [[*each.parameters(), *each.buffers()] if twin is not None else [] for each in (function, twin)]
    with warnings.catch_warnings(), mock.patch.object(fallback, "opaque", wraps=fallback.opaque) as opaque:
        warnings.simplefilter("ignore")
        try:
            want: Any = observe(eager, leaves, options, states[1])
        except Exception as error:
            want = error
        try:
            got: Any = observe(ab.jit(run, backend=options.backend), leaves, options, states[0])
        except ab.BuildError:
            raise
        except (CaptureError, BackendError) as error:
            return Outcome(Status.refused, str(error))
        except Exception as error:
            got = error
    if opaque.called and isinstance(want, dict):
        del want["aliasing"]  # The result of an opaque node is never a view: see docs/operators.md.
    outcome = judge(got, want, options)
    if outcome.status is Status.graph and opaque.called and not isinstance(want, Exception):
        return Outcome(Status.opaque, f"{opaque.call_args.args[0]} {opaque.call_args.args[3:]}")
    return outcome


def judge(got: Any, want: Any, options: Options) -> Outcome:
    if isinstance(want, Exception):
        if not isinstance(got, Exception):
            return Outcome(Status.wrong, f"no error, where eager raises {want!r}")
        return (
            Outcome(Status.graph) if type(got) is type(want) else Outcome(Status.error_type, f"{got!r}, not {want!r}")
        )
    if isinstance(got, Exception):
        return Outcome(Status.crash, repr(got))
    for aspect in want:
        try:
            require_same(got[aspect], want[aspect], options)
        except AssertionError as error:
            return Outcome(Status.wrong, f"{aspect}: {' '.join(str(error).split())}")
    return Outcome(Status.graph)
