"""Histories for results that share memory with an argument or with each other.

The caller has made them real views already, so that a later write to one reaches the others' histories as in eager.
Such a view leads straight to its base, and needs no node of the call. But if other results were computed from it, its
gradient has to pass the call's gates to be observed. Then it gets a node in place of its own, until the next write.
"""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from anabranch.backends.torch import tape
from anabranch.backends.torch.tape import Output
from anabranch.errors import Error
from anabranch.ir.interface.nested import leaves
from anabranch.torchlib import private

_originals = WeakIdKeyDictionary()  # For a view that a graph takes in place of some arguments, those.


class Arguments(NamedTuple):
    """The caller's own tensors. The graph may have had copies."""

    given: list[Any]
    written: Sequence[Tensor] = ()  # By this run, with gradients on.
    entangled: Sequence[Tensor] = ()  # As the function of that name has found.


class CompiledAlias(torch.autograd.Function):
    """Passes a gradient on as it is. The target comes in a list, or autograd would give back a view of it."""

    @staticmethod
    def forward(ctx: Any, target: list[Tensor], source: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return target[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[None, Tensor | None]:
        return None, gradient


class CompiledWrite(torch.autograd.Function):
    """The history of `old.copy_(new)`, where the elements are there already."""

    @staticmethod
    def forward(ctx: Any, old: Tensor, new: Tensor) -> Tensor:
        ctx.mark_dirty(old)
        return old

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        return torch.zeros_like(gradient) if ctx.needs_input_grad[0] else None, gradient


class CompiledCheck(torch.autograd.Function):
    """Carries nothing. A backward pass comes to it if it may show the gradient of one of the tensors."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.tensors = [(x, x.grad_fn) for x in tensors]
        return torch.empty(0)

    @staticmethod
    def backward(ctx: Any, token: None) -> tuple[None, ...]:
        requested = private.requested_nodes()
        if any(node is not None and tape.is_observed(x, node, requested) for x, node in ctx.tensors):
            raise _unobservable()
        return (None,) * len(ctx.tensors)


private.note_hooks(CompiledAlias, "has_hooks")


def _unobservable() -> Error:
    return Error(
        "the gradient of this tensor cannot be observed: it is a view or the base of one, and a compiled call may "
        "write to their memory, or reads it through an expanded view\nhint: pass a `.clone()` of the view"
    )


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


def apart(x: Tensor, alias: Tensor) -> Tensor:
    """The alias with the history that `x` has now. To hold it keeps no later one alive."""
    if x.requires_grad:
        give_history(alias, x)
    return alias


def drop_histories(written: Iterable[Tensor]) -> None:
    """For arguments that were overwritten with something that has none."""
    for x in written:
        if x.requires_grad:
            CompiledWrite.apply(x, x.detach())


def renew(tensors: Iterable[Tensor]) -> None:
    """A view gets a new node only when that is asked for. Until then PyTorch takes it for a leaf, or crashes."""
    for x in tensors:
        _ = x.grad_fn


def _give_history_of_parts(whole: Tensor, parts: Iterable[tuple[Tensor, Tensor]]) -> None:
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


def stand_in(view: Tensor, originals: Sequence[Tensor]) -> None:
    """A graph is to take the view in place of these arguments, which lie in it."""
    _originals[view] = originals


def pool(flat: Tensor, members: Sequence[Tensor]) -> None:
    """The same for a view that was taken of their base."""
    stand_in(flat, members)
    if len(members) == 1 and members[0].requires_grad and not repeats(members[0]):
        _give_history_of_parts(flat, [(members[0], members[0])])


def entangled(arguments: list[Any], written: list[Any], tracked: list[Any]) -> list[Tensor]:
    """The views among the arguments that share a base with one that may be `written`, and those bases.

    A write gives each of them a new node, and the graph does not tell which of its reads go to which node. Nor does
    it tell apart the elements of a pooled argument that lie in one place. A `tracked` write may start a history.
    """
    bases = {id(root(x)) for x in leaves(written) if x.requires_grad} | {id(root(x)) for x in leaves(tracked)}
    pairs = [(x, each) for x in leaves(arguments) for each in _originals.get(x, ())] if _originals else []
    bases.update(id(root(x)) for x, original in pairs if repeats(original) and not repeats(x))
    given = [*leaves(arguments), *(original for _, original in pairs)] if bases else []
    views = [x for x in given if id(private.base_of(x)) in bases and not (x.requires_grad and x.is_leaf)]
    if any(map(private.has_hooks, views)):
        raise _unobservable()
    return [*views, *{id(root(x)): root(x) for x in views}.values()]


def stands_for(view: Tensor, result: Tensor) -> None:
    """The caller gets this view in place of a result. The gradients from the call's other results pass it by."""
    reference = weakref.ref(view)

    @torch.utils.hooks.unserializable_hook
    def check(gradient: Tensor) -> None:
        if (x := reference()) is not None and tape.is_observed(x, x.grad_fn, private.requested_nodes()):
            raise tape.unobservable()

    if hasattr(result.grad_fn, "has_gate"):
        result.register_hook(check)


def _ancestors_first(outputs: Sequence[Output], last: Iterable[Output]) -> tuple[list[Output], list[Output]]:
    """The `last` ones with those that they were computed from, and the rest."""
    found = set(last)
    for output in reversed(outputs):
        found.update(output.upstream if output in found else ())
    return [x for x in outputs if x in found], [x for x in outputs if x not in found]


class _Recorder:
    """Decides how each output comes by its history. Tensors are keys by their ids."""

    def __init__(self, outputs: list[Output], call: Arguments) -> None:
        self.unrecorded = {id(x): x for x in call.written}  # Those that are no output.
        outputs.sort(key=lambda each: id(each.tensor) not in self.unrecorded and root(each.tensor) is not each.tensor)
        self.outputs, self.call = tape.related(outputs), call  # Of those that were made at once, bases come first.
        self.bases = {id(root(x)) for x in leaves(call.given)}
        self.entangled = set(map(id, call.entangled))
        self.sources = {x for y in outputs for x in y.upstream}
        self.owners: dict[int, list[Output]] = defaultdict(list)  # For a base, the outputs that give it a new history.
        self.hidden: dict[int, list[Output]] = defaultdict(list)  # For a base that the caller does not get, its views.
        self.borrowers = set[Output]()  # They have a history already, or will get it from their base.
        views, seen = list[Output](), set(map(id, leaves(call.given)))
        for output in self.outputs:
            x = output.tensor
            if self.unrecorded.pop(id(x), None) is not None:
                output.hand_over, output.is_written, output.is_leaf = CompiledWrite.apply, True, False
                output.is_exact &= id(root(x)) not in self.entangled
                self.owners[id(root(x))].append(output)
            elif id(x) in seen:
                self.borrowers.add(output)
            elif private.base_of(x) is None:
                output.computed = x
                self.owners[id(x)].append(output)
            elif not output.is_leaf:
                output.hand_over = give_history
                views.append(output)
            seen.add(id(x))
        for view in views:
            self.place_view(view)

    @functools.cached_property
    def repeating(self) -> set[int]:
        """The bases of the arguments that a view by strides would not give each element's own gradient."""
        return {id(root(x)) for x in leaves(self.call.given) if x.requires_grad and repeats(x)}

    def place_view(self, view: Output) -> None:
        base = root(view.tensor)
        owners, is_own = self.owners.get(id(base), ()), id(base) not in self.bases
        if id(base) in self.entangled or id(base) in self.repeating or not (owners or base.requires_grad):
            if is_own:
                self.hidden[id(base)].append(view)
            return
        is_in_between = view in self.sources or any(x.hand_over is give_history for x in view.upstream)
        follows_base = all(x.is_exact and x.history.site in view.history.sites for x in owners)
        if not (is_in_between and follows_base and view.is_exact):
            self.borrowers.add(view)
        if is_own:  # So autograd derives the view's history anew, once the base has one.
            torch.autograd.graph.increment_version(base)

    def record(self, run: tape.Run, inputs: Sequence[Tensor]) -> None:
        drop_histories(self.unrecorded.values())
        for output in self.borrowers:
            output.computed, output.hand_over = output.computed.detach(), None
            output.is_exact = output.is_leaf = False
        needed = [output for output in self.outputs if output not in self.borrowers or output in self.sources]
        if self.entangled and needed:
            early, late = _ancestors_first(needed, (output for output in needed if output.is_written))
            check, checked = functools.cache(lambda: CompiledCheck.apply(*self.call.entangled)), set(late)
            tape.record(run, early + late, inputs, lambda output: [check()] if output in checked else [])
        elif needed:
            tape.record(run, needed, inputs)
        for views in self.hidden.values():
            _give_history_of_parts(root(views[0].tensor), [(view.tensor, view.computed) for view in views])


def record(run: tape.Run, outputs: list[Output], inputs: Sequence[Tensor], call: Arguments) -> None:
    """As `tape.record`. A written argument gets the history of the first output that is that tensor."""
    if call.written or call.entangled or any(x.tensor is not x.computed for x in outputs):
        _Recorder(outputs, call).record(run, inputs)
    elif outputs:
        tape.record(run, tape.related(outputs) if len(outputs) > 1 else outputs, inputs)
