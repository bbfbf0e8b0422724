"""Puts the results of a call on PyTorch's tape, each with edges to just what it was computed from.

One result is one node, which runs the backward program. With several, the gradient of what they share must be summed
before it goes further, so the work cannot be cut up by result. Instead:

- The node of a result only notes the gradient that reaches it. Its edges lead to gates.
- A *gate* stands before some inputs, or before a result that others were computed from. Autograd comes to it after
  every result that depends on those. It runs the backward program if a gradient has been noted since the last run.

So a backward pass runs the program once, at the first gate of inputs. A gate of a result does nothing unless somebody
observes that result's gradient. Then it hands autograd the gradient that the program finds there, and if hooks or other
uses change that, the program runs again with the changed one in its place.
"""

from __future__ import annotations

import bisect
import functools
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from anabranch.errors import Error
from anabranch.torchlib import private

if TYPE_CHECKING:
    from anabranch.autodiff.history import History, Site

Slot = tuple[int, ...]  # The place of a result, and then positions in its lists.
Tap = tuple[int, int]  # Which list of probes, and the number of the run.


class Run(Protocol):
    """What a call has left for its backward pass. Inputs are counted through all lists."""

    residuals: list[Tensor]
    frees: bool  # Whether it has saved anything that a backward pass should release.

    def watched(self, slot: Slot) -> list[Tensor]:
        """The inputs that must not change before this result's gradient is taken."""

    def pull(
        self,
        residuals: Sequence[Tensor],
        seeds: dict[Slot, Tensor],
        replaced: dict[Tap, Tensor] | None,
        originals: dict[int | Tap, Tensor],
    ) -> tuple[list[Tensor | None], Any]:
        """A gradient for each input and, unless `replaced` is None, a flat one or None by list of probes and number."""


@dataclass(eq=False, slots=True)
class Output:
    slot: Slot
    computed: Tensor  # What gets the node.
    tensor: Tensor  # What the caller gets. If that is another one, `hand_over` or its base gives it a history.
    history: History
    inputs: int  # A bit for each input that it has an edge to.
    is_leaf: bool
    is_exact: bool  # Whether its tap, if it has one, is certain to see the gradient of just this tensor.
    upstream: list[Output] = field(default_factory=list)  # The other results that it has an edge to.
    hand_over: Callable[[Tensor, Tensor], Any] | None = None  # Gives `tensor` the history of `computed`.
    is_written: bool = False  # Whether it is an argument. What that held before gets zeros, which may be observed.

    @property
    def tap(self) -> Tap | None:
        return None if self.history.site is None else (self.history.site.probe, self.history.number)


@functools.lru_cache(1024)
def _bits(mask: int) -> tuple[int, ...]:
    found = []
    while mask:
        found.append((mask & -mask).bit_length() - 1)
        mask &= mask - 1
    return tuple(found)


def _anchor() -> Tensor:
    """What makes a node's result require grad when nothing else does."""
    return torch.empty(0, requires_grad=True)


def _second_time() -> RuntimeError:
    return RuntimeError(
        "Trying to backward through the graph a second time. Its saved values were freed by the first "
        "backward pass: specify retain_graph=True to keep them."
    )


def unobservable() -> Error:
    return Error(
        "the gradient of this result of a compiled call cannot be observed: other results were computed from it, and "
        "it is a view of another dtype, or shares its memory with a tensor that a branch, loop or list picks\n"
        "hint: call `.clone()` on it inside the compiled code, before its other uses"
    )


def is_observed(tensor: Tensor, node: Any, requested: set[Any] | None) -> bool:
    """Whether the backward pass, which asks for the `requested` nodes, is known to show this tensor's gradient."""
    return tensor.retains_grad or private.has_hooks(tensor) or hasattr(node, "has_hooks") or node in (requested or ())


class CompiledGraph(torch.autograd.Function):
    """The node of a call with one result that requires grad. `grad_fn` and autograd's messages show its name."""

    @staticmethod
    def forward(ctx: Any, run: Run, output: Output, *inputs: Tensor) -> Tensor:
        # The inputs are saved too, for autograd to notice a change to the memory that a residual shares with one.
        saved, run.residuals = [*run.residuals, *run.watched(output.slot)], []
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.saves, ctx.slot, ctx.edges = bool(saved), output.slot, _bits(output.inputs)
        ctx.run, ctx.inputs = run, inputs
        return output.computed

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Any, ...]:
        run, saved = ctx.run, ctx.saved_tensors if ctx.saves else ()
        if run is None:
            raise _second_time()
        originals = dict(zip(ctx.edges, ctx.inputs, strict=False)) if torch.is_grad_enabled() else {}
        if run.frees and not private.keeps_graph():
            ctx.run = ctx.inputs = None
        if cotangent is None or not ctx.edges:
            return (None,) * len(ctx.needs_input_grad)
        gradients, _ = run.pull(saved, {ctx.slot: cotangent}, None, originals)
        return None, None, *[gradients[edge] for edge in ctx.edges]


class _Saved(torch.autograd.Function):
    """Keeps tensors where hooks for saved tensors see them. No edge leads to it, so no backward pass frees them."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: list[Any]) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty(0)


class _Kept:
    """All that takes memory. It lives while the node of a result has yet to go backward."""

    def __init__(self, run: Run) -> None:
        # Each result checks the versions that matter to it, so these are saved under counters of their own.
        self.saved = _Saved.apply(_anchor(), [x if x is None else x.data for x in run.residuals])
        self.run, run.residuals = run, []
        self.sources: weakref.WeakSet[_Sources] = weakref.WeakSet()


@dataclass(eq=False)
class _Sources:
    """The tensors behind a gate. Were the call to hold them, each result would keep alive the graphs of all."""

    tensors: dict[int | Tap, Tensor]
    node: Any = None  # Of a result.
    is_exact: bool = True
    is_written: bool = False
    # The view that the caller got for that result, if any. Its base may lead here, so to hold it would be a cycle.
    view: weakref.ref[Tensor] | None = None

    def shown(self, key: int | Tap) -> Tensor:
        view = None if self.view is None else self.view()
        return self.tensors[key] if view is None else view


class _Pass:
    """One backward pass of autograd, as far as it has come."""

    def __init__(self, kept: _Kept | None) -> None:
        self.kept = kept
        self.seeds: dict[Slot, Tensor] = {}
        self.replaced: dict[Tap, Tensor] | None = None  # None until a result is observed.
        self.shown: dict[Tap, Tensor] = {}
        self.found: tuple[list[Tensor | None], Any] | None = None  # None when the program has to run again.

    @functools.cached_property
    def residuals(self) -> Sequence[Tensor]:
        assert self.kept is not None
        return self.kept.saved.grad_fn.saved_tensors

    @functools.cached_property
    def requested(self) -> set[Any] | None:
        return private.requested_nodes()

    def note(self, slot: Slot, tap: Tap | None, gradient: Tensor) -> None:
        if self.kept is None:
            raise _second_time()
        if tap is None or self.replaced is None or tap not in self.shown:
            self.seeds[slot] = gradient
        elif torch.is_grad_enabled() or gradient.is_sparse or not torch.equal(gradient, self.shown[tap]):
            self.replaced[tap] = gradient
        else:
            return
        self.found = None

    def gradients(self) -> tuple[list[Tensor | None], Any]:
        assert self.kept is not None
        if self.found is None:
            held = [each for each in self.kept.sources if each.is_exact] if torch.is_grad_enabled() else ()
            originals = {key: x for each in held if each.view for key, x in each.tensors.items()}
            shown = ((each.node, key, each.shown(key)) for each in held for key in each.tensors)
            originals |= {key: x for node, key, x in shown if node in (None, x.grad_fn)}
            self.found = self.kept.run.pull(self.residuals, self.seeds, self.replaced, originals)
        return self.found

    def for_inputs(self, edges: Sequence[int]) -> Iterator[Tensor | None]:
        gradients, _ = self.gradients()
        for edge in edges:
            gradient, gradients[edge] = gradients[edge], None  # Autograd copies a gradient that others still hold.
            yield gradient

    def for_result(self, tap: Tap, sources: _Sources, shape: torch.Size) -> Tensor | None:
        tensor, node = sources.shown(tap), sources.node
        if not is_observed(tensor, node, self.requested):
            is_in_doubt = node is None or tensor.grad_fn is not node or sources.is_written or self.requested is None
            if not (is_in_doubt and sources.is_exact):  # To take it for observed costs only time.
                return None
        elif not sources.is_exact:
            raise unobservable()
        if self.replaced is None:
            self.replaced, self.found = {}, None
        flat = self.gradients()[1][tap[0]][tap[1]]
        if flat is None:
            return None
        self.shown[tap] = flat.view(shape)
        return self.shown[tap].clone()  # A hook may change it in place.


class _Call:
    """What all nodes of a call share."""

    def __init__(self, kept: _Kept) -> None:
        self.kept = weakref.ref(kept)
        # Autograd holds each pass, by its callback, until that pass ends or fails.
        self.passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()

    def current(self) -> _Pass:
        number = private.BACKWARD_PASS()
        found = self.passes.get(number)
        if found is None:
            found = self.passes[number] = _Pass(self.kept())
            private.after_backward(lambda: found)
        return found


class CompiledResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, kept: _Kept, output: Output, *tokens: Tensor) -> Tensor:
        watched = kept.run.watched(output.slot)
        ctx.save_for_backward(*watched)
        ctx.set_materialize_grads(False)
        ctx.call, ctx.kept, ctx.saves, ctx.slot, ctx.tap = call, kept, bool(watched), output.slot, output.tap
        return output.computed

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Any, ...]:
        current = ctx.call.current()
        if ctx.saves:
            _ = ctx.saved_tensors
        if cotangent is not None:
            current.note(ctx.slot, ctx.tap, cotangent)
        if ctx.kept is not None and ctx.kept.run.frees and not private.keeps_graph():
            ctx.kept = None
        return (None,) * len(ctx.needs_input_grad)


private.note_hooks(CompiledResult, "has_hooks")


class CompiledGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, kept: _Kept, sources: _Sources, *tensors: Tensor) -> Tensor:
        kept.sources.add(sources)
        ctx.set_materialize_grads(False)
        ctx.call, ctx.keys, ctx.shape = call, list(sources.tensors), tensors[0].shape
        ctx.sources = weakref.WeakKeyDictionary({kept: sources})
        return torch.empty(0)

    @staticmethod
    def backward(ctx: Any, token: None) -> tuple[Any, ...]:
        current, first = ctx.call.current(), ctx.keys[0]
        if not current.seeds:
            return (None,) * len(ctx.needs_input_grad)
        if isinstance(first, int):
            return None, None, None, *current.for_inputs(ctx.keys)
        return None, None, None, current.for_result(first, ctx.sources[current.kept], ctx.shape), None


def related(outputs: Sequence[Output]) -> list[Output]:
    """In the order of their making, with their `upstream`.

    That leaves out the edges that others imply, so that a chain of results has no more edges than links.
    """
    outputs = sorted(outputs, key=lambda output: (output.history.site is None, output.history.number))
    made: dict[Site, list[Output]] = defaultdict(list)

    def number(output: Output) -> int:
        return output.history.number

    for output in outputs:
        implied: set[Site] = set()
        for site, runs in reversed(output.history.sites.items()):
            earlier = [] if site in implied else made[site]
            end = len(earlier) if runs is None else bisect.bisect_left(earlier, runs.stop, key=number)
            while end and (runs is None or number(earlier[end - 1]) >= runs.start):
                output.upstream.append(nearest := earlier[end - 1])
                implied.update(each for each, repeats in nearest.history.sites.items() if repeats is None)
                own = nearest.history.sites[site]
                end = 0 if own is None else bisect.bisect_left(earlier, own.start, key=number)
        if output.history.site is not None:
            made[output.history.site].append(output)
    return outputs


def _make_node(output: Output, function: Any, *arguments: Any) -> None:
    made = function.apply(*arguments)
    if output.hand_over:
        output.hand_over(output.tensor, made)


def record(
    run: Run,
    outputs: Sequence[Output],
    inputs: Sequence[Tensor],
    further: Callable[[Output], Sequence[Tensor]] | None = None,
) -> None:
    """Give each of these `related` outputs its history, with any `further` edges. The grad mode is on."""
    if len(outputs) == 1 and not outputs[0].is_leaf and not further:
        (only,) = outputs
        return _make_node(
            only, CompiledGraph, run, only, *([inputs[edge] for edge in _bits(only.inputs)] or [_anchor()])
        )
    kept = _Kept(run)
    call = _Call(kept)

    def gate(sources: _Sources, *others: Tensor) -> Tensor:
        return CompiledGate.apply(call, kept, sources, *sources.tensors.values(), *others)

    # Autograd takes later nodes first, so the gates of inputs wait for every result that a pass reaches.
    direct = [y.inputs & ~functools.reduce(operator.or_, (x.inputs for x in y.upstream), 0) for y in outputs]
    users: dict[int, list[int]] = defaultdict(list)
    for mask in dict.fromkeys(direct):
        for edge in _bits(mask):
            users[edge].append(mask)
    groups: dict[tuple[int, ...], dict[int | Tap, Tensor]] = defaultdict(dict)
    for edge, masks in users.items():
        groups[tuple(masks)][edge] = inputs[edge]
    tokens: dict[int, list[Tensor]] = defaultdict(list)
    for sharing, tensors in groups.items():
        token = gate(_Sources(tensors))
        for mask in sharing:
            tokens[mask].append(token)

    gates: dict[Output, Tensor] = {}

    def gate_of(output: Output) -> Tensor:
        if output not in gates:
            assert output.tap is not None
            x = output.tensor
            sources = _Sources({output.tap: x}, x.grad_fn, output.is_exact, output.is_written)
            gates[output] = gate(sources, output.computed)
            if output.hand_over and private.base_of(x) is not None:
                sources.tensors, sources.view = {output.tap: output.computed}, weakref.ref(x)
            elif x is output.computed and sources.node is not None:
                sources.node.has_gate = True
        return gates[output]

    for output, mask in zip(outputs, direct, strict=True):
        if output.is_leaf:
            output.tensor.requires_grad_()
        else:
            edges = [*tokens[mask], *map(gate_of, output.upstream), *(further(output) if further else ())] or [
                _anchor()
            ]
            _make_node(output, CompiledResult, call, kept, output, *edges)
