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

import torch
from torch import Tensor

from anabranch.backends.torch import tape
from anabranch.backends.torch.arguments import Arguments, CompiledCheck
from anabranch.backends.torch.histories import (
    CompiledWrite,
    drop_histories,
    give_history,
    give_history_of_parts,
    repeats,
    root,
)
from anabranch.backends.torch.tape import Output
from anabranch.ir.interface.nested import leaves
from anabranch.torchlib import private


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
            give_history_of_parts(root(views[0].tensor), [(view.tensor, view.computed) for view in views])


def record(run: tape.Run, outputs: list[Output], inputs: Sequence[Tensor], call: Arguments) -> None:
    """As `tape.record`. A written argument gets the history of the first output that is that tensor."""
    if call.written or call.entangled or any(x.tensor is not x.computed for x in outputs):
        _Recorder(outputs, call).record(run, inputs)
    elif outputs:
        tape.record(run, tape.related(outputs) if len(outputs) > 1 else outputs, inputs)
