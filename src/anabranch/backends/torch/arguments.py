"""The caller's own tensors in a call that records gradients, where the graph takes others in their place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from anabranch.backends.torch import tape
from anabranch.backends.torch.histories import give_history, give_history_of_parts, repeats, root
from anabranch.errors import Error
from anabranch.ir.derivatives import WRITTEN_LEAF
from anabranch.ir.interface.nested import leaves, mapped
from anabranch.torchlib import private

_originals = WeakIdKeyDictionary()  # For a view that a graph takes in place of some arguments, those.


def _unobservable() -> Error:
    return Error(
        "the gradient of this tensor cannot be observed: it is a view or the base of one, and a compiled call may "
        "write to their memory, or reads it through an expanded view\nhint: pass a `.clone()` of the view"
    )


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


def stand_in(view: Tensor, originals: Sequence[Tensor]) -> None:
    """A graph is to take the view in place of these arguments, which lie in it."""
    _originals[view] = originals


def pool(flat: Tensor, members: Sequence[Tensor]) -> None:
    """The same for a view that was taken of their base."""
    stand_in(flat, members)
    if len(members) == 1 and members[0].requires_grad and not repeats(members[0]):
        give_history_of_parts(flat, [(members[0], members[0])])


def _entangled(arguments: list[Any], written: list[Any], tracked: list[Any]) -> list[Tensor]:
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


def _apart(x: Tensor, alias: Tensor) -> Tensor:
    """The alias with the history that `x` has now. To hold it keeps no later one alive."""
    if x.requires_grad:
        give_history(alias, x)
    return alias


def _is_leaf(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled() and (x.is_leaf or root(x).is_leaf)


def check_writable(x: Tensor, tracked: bool) -> None:
    if tracked and _is_leaf(x):
        raise RuntimeError(WRITTEN_LEAF)


def without_repeats(x: Tensor) -> Tensor:
    """A leaf has a gradient for each element. So a copy stands for it, which has gaps where it has repeats."""
    if not (x.is_leaf and _is_leaf(x) and repeats(x)):
        return x
    steps, span = list(x.stride()), 1
    for axis in sorted(range(x.ndim), key=lambda axis: (not steps[axis], steps[axis], -axis)):
        steps[axis] = steps[axis] if steps[axis] >= span else span + 1
        span = steps[axis] * x.shape[axis]
    return x.new_empty_strided(x.shape, steps).copy_(x)


class Arguments:
    """The graph gets `inputs`, and its writes go to `targets`. Each is a row like the `given` arguments."""

    def __init__(self, given: Sequence[Any]) -> None:
        self.given, self.inputs, self.targets = list(given), list(given), list(given)
        self.entangled: list[Tensor] = []
        self.written: list[Tensor] = []  # By this run, with gradients on.
        self._versions: dict[int, Any] = {}

    def prepare(self, written: Sequence[int], tracked: Sequence[int], read: Sequence[int]) -> None:
        """For the places that a run may write. The graph reads copies, as the backward pass may need what they held."""
        self.entangled = _entangled(self.given, *([self.given[at] for at in places] for places in (written, tracked)))
        if ids := set(map(id, self.entangled)):
            self.inputs = mapped(lambda x: _apart(x, x.detach()) if id(x) in ids else x, self.inputs)
        for place in written:
            self.inputs[place] = mapped(Tensor.clone if place in read else _unread, self.given[place])
            self.targets[place] = mapped(_tracked_target if place in tracked else Tensor.detach, self.given[place])
        self._versions = {place: mapped(private.version, self.targets[place]) for place in tracked}

    def final(self, place: int) -> Any:
        """After the run: a tracked argument, with None for each tensor that was not written."""
        return self._if_written(self.given[place], self.targets[place], self._versions[place])

    def _if_written(self, old: Any, target: Any, version: Any) -> Any:
        if type(old) is list:
            return [self._if_written(*each) for each in zip(old, target, version, strict=True)]
        if old is None or private.version(target) == version:
            return None
        check_writable(old, True)
        self.written.append(old)
        return old


def _unread(x: Tensor) -> Tensor:
    return _apart(x, x.data)


def _tracked_target(x: Tensor) -> Tensor:
    """A write that eager would refuse must not reach the tensor."""
    return x.detach().clone(memory_format=torch.contiguous_format) if _is_leaf(x) else x.detach()
