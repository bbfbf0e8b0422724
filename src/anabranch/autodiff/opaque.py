"""The functions behind the backward nodes of opaque calls. They run on PyTorch tensors, under its autograd."""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from anabranch.errors import CaptureError
from anabranch.ir.interface.nested import all_leaves, map_all


def encode(gradient: Any, depth: int) -> list[Any]:
    """Tensors and Nones, in lists nested `depth` deep, as the values of an adjoint: its parts, then its flag."""
    if gradient is None:
        return [None] * (depth + 1) + [False]
    if not depth:
        return [gradient, True]
    items = [encode(item, depth - 1) for item in gradient]
    return [[item[part] for item in items] for part in range(depth + 1)] + [True]


def decode(values: Sequence[Any]) -> Any:
    """The inverse of `encode`."""
    *parts, live = values
    if not live:
        return None
    return parts[0] if len(parts) == 1 else [decode(item) for item in zip(*parts, strict=True)]


def paired(value: Any, gradient: Any) -> Iterator[tuple[Any, Any]]:
    """Each leaf of `value` with its gradient. None stands for a whole list of Nones."""
    if not isinstance(value, list):
        yield value, gradient
        return
    for pair in zip(value, [None] * len(value) if gradient is None else gradient, strict=True):
        yield from paired(*pair)


@dataclass(frozen=True)
class Layout:
    """How deep in lists the tensors are, for the operands that need a gradient and the results that have one."""

    operands: dict[int, int]
    results: dict[int, int]
    inputs: dict[int, int]  # The operands that are inputs of the program, with their places there.


@dataclass(frozen=True, eq=False)
class OnInputs:
    """The function of an opaque call, some of whose operands are inputs of the program."""

    function: Callable[..., Any]
    inputs: dict[int, int]

    def __call__(self, *operands: Any) -> Any:
        return self.function(*operands)


_sparse: ContextVar[dict[int, list[Any]] | None] = ContextVar("sparse", default=None)


@contextlib.contextmanager
def collecting_sparse(gradients: dict[int, list[Any]]) -> Iterator[None]:
    """The graph has only dense tensors. In this block, a sparse gradient for an input goes to that input's list."""
    token = _sparse.set(gradients)
    try:
        yield
    finally:
        _sparse.reset(token)


@dataclass(eq=False)
class _Graph:
    inputs: list[Any]
    outputs: list[Any]

    def pull(self, layout: Layout, seeds: Sequence[Any], nested: bool) -> list[Any]:
        import torch

        values = iter(seeds)
        pairs: list[tuple[Any, Any]] = []
        for place, depth in layout.results.items():
            pairs += paired(self.outputs[place], decode([next(values) for _ in range(depth + 2)]))
        pairs = [(y, g) for y, g in pairs if g is not None and y.requires_grad]
        inputs = [x for place in layout.operands for x in all_leaves(self.inputs[place]) if x is not None]
        found: Sequence[Any] = [None] * len(inputs)
        if pairs and inputs:
            outputs, cotangents = zip(*pairs, strict=True)
            found = torch.autograd.grad(
                outputs, inputs, cotangents, retain_graph=True, create_graph=nested, allow_unused=True
            )
        gradients, sparse = iter(found), _sparse.get()

        def gradient_for(place: int, x: Any) -> Any:
            g = None if x is None else next(gradients)
            if g is not None and g.layout is not torch.strided:
                if sparse is not None and place in layout.inputs:
                    return sparse[layout.inputs[place]].append(g)
                g = g.to_dense()
            return None if g is None else g.resolve_conj().clone()

        return [
            value
            for place, depth in layout.operands.items()
            for value in encode(map_all(functools.partial(gradient_for, place), self.inputs[place]), depth)
        ]


def _trace(function: Callable[..., Any], operands: Sequence[Any], wanted: Any, nested: bool) -> _Graph:
    import torch

    def variable(x: Any) -> Any:
        if x is None:
            return None
        return x.view_as(x) if nested and x.requires_grad else x.detach().requires_grad_()

    def constant(x: Any) -> Any:
        return x.detach() if isinstance(x, torch.Tensor) and not nested else x

    with torch.inference_mode(False), torch.enable_grad():
        inputs = [map_all(variable if place in wanted else constant, x) for place, x in enumerate(operands)]
        for place, tensor in getattr(function, "closed_over", {}).items():
            inputs[place] = tensor if tensor.requires_grad else inputs[place]
        return _Graph(inputs, list(getattr(function, "with_graph", function)(*inputs)))


@dataclass(frozen=True, eq=False)
class Pullback:
    """Takes the operands of a pure call and then adjoints of its results. It is itself differentiable."""

    function: Callable[..., Any]
    layout: Layout

    def __call__(self, *values: Any) -> list[Any]:
        import torch

        count = len(values) - sum(depth + 2 for depth in self.layout.results.values())
        nested = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in all_leaves(list(values)))
        graph = _trace(self.function, values[:count], self.layout.operands, nested)
        return graph.pull(self.layout, values[count:], nested)


_tickets = itertools.count()
_graphs: weakref.WeakValueDictionary[int, _Graph] = weakref.WeakValueDictionary()
_unowned: dict[int, _Graph] = {}
_owner: ContextVar[list[Any] | None] = ContextVar("owner", default=None)


@contextlib.contextmanager
def owning(graphs: list[Any]) -> Iterator[None]:
    """Autograd graphs that are kept in this block live as long as the list. Others go when they are used."""
    token = _owner.set(graphs)
    try:
        yield
    finally:
        _owner.reset(token)


@dataclass(frozen=True, eq=False)
class Keeping:
    """A call with an effect, which must not run twice. It gives a ticket for its autograd graph after its results."""

    function: Callable[..., Any]
    wanted: frozenset[int]
    name: str

    def __call__(self, *operands: Any) -> list[Any]:
        import torch

        graph, ticket, owner = _trace(self.function, operands, self.wanted, False), next(_tickets), _owner.get()
        self._require_closed(graph)
        _graphs[ticket] = graph
        if owner is None:
            _unowned[ticket] = graph
        else:
            owner.append(graph)
        return [*map_all(lambda y: y.detach().clone() if isinstance(y, torch.Tensor) else y, graph.outputs), ticket]

    def _require_closed(self, graph: _Graph) -> None:
        inputs = {id(x) for x in all_leaves(graph.inputs)}
        waiting, seen = [getattr(y, "grad_fn", None) for y in all_leaves(graph.outputs)], set()
        while waiting:
            step = waiting.pop()
            if step is not None and step not in seen:
                seen.add(step)
                waiting += [following for following, _ in step.next_functions]
                if hasattr(step, "variable") and id(step.variable) not in inputs:
                    raise CaptureError(
                        f"{self.name} uses a tensor that requires grad and is not among its arguments, "
                        "so its gradient would be lost: pass it as an argument"
                    )


@dataclass(frozen=True, eq=False)
class KeptPullback:
    """Takes a ticket of `Keeping`, then adjoints of the results, and last the operands, which it ignores."""

    layout: Layout

    def __call__(self, ticket: int, *seeds: Any) -> list[Any]:
        if ticket not in _graphs:
            raise RuntimeError("a gradient inside the graph can pass through each call into Python only once")
        found = _graphs[ticket].pull(self.layout, seeds, False)
        _unowned.pop(ticket, None)
        return found
