"""Makes a call of a marked function while the graph runs, and checks that it kept to what the graph assumes."""

from __future__ import annotations

import functools
import gc
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from anabranch.capture.flow import abstract, packing
from anabranch.capture.interpreter.values import Unknown
from anabranch.capture.python import histories
from anabranch.capture.python.changes import Survey, Watch, constants_in
from anabranch.capture.python.marked import Marked, differs
from anabranch.capture.python.modes import Modes
from anabranch.capture.python.results import Result
from anabranch.capture.python.sharing import Storage, require_unshared, storages_of
from anabranch.capture.world import patterns
from anabranch.errors import CaptureError, Error
from anabranch.guards import Guards, python
from anabranch.ir import Type
from anabranch.ir.interface import matching, ndarrays
from anabranch.ir.interface import patterns as p
from anabranch.ir.interface.nested import mapped
from anabranch.ir.ops.effects import Loans
from anabranch.torchlib import private
from anabranch.torchlib.arguments import values_in
from anabranch.torchlib.fallback import changed_elements


class Call(NamedTuple):
    """A call under `jit` that is under way."""

    inputs: Sequence[Any]
    survey: Callable[[], list[Any]]  # Gives all that the graph has read from outside, as it is now.
    writers: list[Any]  # The writer of its state, if it has one.
    returned: dict[Runner, Watch]  # Over the latest result of a function, of which the graph still needs its copy.

    def watch_state(self, reads_tensors: bool) -> Watch:
        """Over the copies of its own values that the graph has put into the state so far."""
        values, closed = [], set[int]()
        for writer in self.writers:
            closed.update(map(id, writer.objects))
            for place, value in writer.written.items():
                values.append(value)
                closed |= constants_in(writer.writes[place].pattern)
        return Watch(values, closed, reads_tensors=reads_tensors)


CALL: ContextVar[Call | None] = ContextVar("call", default=None)


class Input(NamedTuple):
    position: int
    is_detached: bool


def _callers_tensors(operands: Sequence[Any], inputs: dict[int, Input]) -> dict[int, torch.Tensor]:
    """Python gets the very tensor for an input, unless the graph has newer contents for it."""
    found: dict[int, torch.Tensor] = {}
    if (under_way := CALL.get()) is None:
        return found
    for place, (position, is_detached) in inputs.items():
        x, real = operands[place], under_way.inputs[position]
        if x.data_ptr() == real.data_ptr() or torch.equal(x, real):
            found[place] = real.detach() if is_detached else real
    return found


@dataclass(eq=False)
class Runner:
    """The function of the opaque node.

    Its operands are the leaves of the `call`, a bool for each place in `tracked`, and the `weights`. Its results are
    the leaves of the `shape`, a bool for each of them in `flagged` that says if it has a history, and the new contents
    of the `written` operands, with a mask for each.
    """

    marked: Marked
    call: p.Pattern
    shape: abstract.AbstractValue
    written: list[int]
    inputs: dict[int, Input]  # The operands that the caller has too, by place.
    parameters: list[torch.Tensor]  # Those of them that are themselves also where a gradient is taken.
    weights: list[torch.Tensor] | None  # None where no gradient passes through the call.
    trains: bool  # The weights get a gradient. In a `Program` they do not, like its own.
    awaited: tuple[type[BaseException], ...]  # The errors for which a handler around the call waits.
    modes: Modes
    tracked: list[tuple[str, int]]  # Which "operand", or which result in the "state", may have a history.
    flagged: list[int]
    guards: Guards | None  # Those of a `Program`, which has no `Call`.
    earlier: Collection[Runner] = ()  # The calls whose results the graph still reads after this one.
    changes_arguments_later: bool = False  # Whether the program goes on to change an object that it passes.
    in_reach: Callable[[Runner, Call], tuple[list[torch.Tensor], bool]] | None = None  # See `reach`.
    is_needed_later: bool = False  # Whether it is among those of any call.

    @functools.cached_property
    def _match(self) -> matching.Matcher:
        pattern = patterns.of_shape(
            self.shape, itertools.count(), lambda x: p.Const(p.ANY if type(x) is Unknown else x)
        )
        return matching.matcher(pattern, self._types, numpy=False)

    @functools.cached_property
    def _types(self) -> list[Type]:
        return packing.leaf_types(self.shape, True)

    @functools.cached_property
    def _constants(self) -> set[int]:
        return constants_in(self.call)

    @functools.cached_property
    def _survey(self) -> Callable[[], list[Any]]:
        assert self.guards is not None
        return functools.partial(python.surveyor(self.guards), None, None)

    def __call__(self, *operands: Any, loans: Loans | None, is_differentiated: bool = False) -> list[Any]:
        count = len(operands) - len(self.weights or ())
        given, flags = operands[: count - len(self.tracked)], operands[count - len(self.tracked) : count]
        found, storages, kept = self._run(given, flags, is_differentiated, loans)
        found = found if is_differentiated else mapped(torch.detach, found)
        if loans and loans.written:
            has_history = any(x.requires_grad for x in values_in(found, torch.Tensor))
            require_unshared(self.marked, loans, storages, has_history)
        if self.weights is not None and self.trains:
            _require_known(self.marked, [*self.weights, *self.parameters])
        if kept and (under_way := CALL.get()):
            under_way.returned[self] = Watch(kept, reads_tensors=True)
        return found

    def _run(
        self, given: Sequence[Any], flags: Sequence[bool], is_differentiated: bool, loans: Loans | None
    ) -> tuple[list[Any], list[Storage], list[torch.Tensor]]:
        real, row = self._arguments(given, flags, is_differentiated)
        with_history = set(itertools.compress(self.tracked, flags))
        _mark_state(place for kind, place in with_history if kind == "state")
        originals = [row[place].detach().clone() for place in self.written]
        result, shared, found = self._call(given, row)
        returned = set(map(id, result.leaves)) if is_differentiated else ()
        copies = values_in([x for at, x in enumerate(row) if at not in real], torch.Tensor)
        histories.require_no_hooks(self.marked.name, (x for x in copies if id(x) not in returned))
        if result.has_dead_end and self.trains and (is_differentiated or not self.weights):
            histories.refuse()
        storages, first = [], len(given) + len(flags) + len(self.weights or ())
        if loans and loans.written:
            storages = storages_of([*enumerate(row), *enumerate(found, first)], real, result, shared)
        # Python may write to these in a later call. With `.data`, a write to another part of their memory is no change.
        unwritten = [
            x for at, x in enumerate(found, first) if self.is_needed_later and not (loans and at in loans.written)
        ]
        views = [x.data for x in values_in(unwritten, torch.Tensor)]
        has_history = [found[place] is None or found[place].requires_grad for place in self.flagged]
        contents = [row[place] for place in self.written]
        masks = map(changed_elements, originals, contents)
        results = [*mapped(torch.clone, found), *has_history, *mapped(torch.clone, contents), *masks]
        return results, storages, views

    def _arguments(
        self, given: Sequence[Any], flags: Sequence[bool], is_differentiated: bool
    ) -> tuple[dict[int, torch.Tensor], list[Any]]:
        """The operands that Python gets as they are, by place, and what it gets for all."""
        free = {at: each for at, each in self.inputs.items() if not (is_differentiated and given[at].requires_grad)}
        real = _callers_tensors(given, free)
        real |= {at: x for at, x in enumerate(given) if any(x is weight for weight in self.parameters)}
        row, sources = real.copy(), list(under_way.inputs) if (under_way := CALL.get()) else []
        for kind, at in itertools.compress(self.tracked, flags):  # A tensor may have been computed from those before.
            if kind == "operand" and at not in row and not is_differentiated:
                row[at] = _copy(given[at], True, sources)
                sources.append(row[at])
        return real, [row[at] if at in row else _copy(x, False, ()) for at, x in enumerate(given)]

    def _watches(self, under_way: Call | None) -> list[Watch | Survey]:
        if under_way is None:
            return [Survey(self._survey)] if self.guards else []
        reached, reaches_state = self.in_reach(self, under_way) if self.in_reach else ([], True)
        inputs = Watch(reached, reads_tensors=True)
        returned = (under_way.returned[each] for each in self.earlier if each in under_way.returned)
        return [Survey(under_way.survey), inputs, under_way.watch_state(reaches_state), *returned]

    def _call(self, given: Sequence[Any], row: list[Any]) -> tuple[Result, Any, list[Any]]:
        """The result, the same in the form that the graph takes, and its leaves."""
        marked, under_way = self.marked, None if self.guards else CALL.get()
        args, kwargs, gradients = p.build(self.call, row)
        for leaf, gradient in gradients:
            leaf.grad = gradient
        wrote_before = marked.writes
        arguments, watches = Watch((*args, *kwargs.values()), self._constants), self._watches(under_way)
        references = arguments.references()
        try:
            with (
                self.modes.entered(under_way.inputs if under_way else ()),
                torch.set_grad_enabled(self.weights is not None),
            ):
                result = marked.observed_call(args, kwargs)
        except self.awaited as error:
            raise CaptureError(
                f"`{marked.name}` raised {type(error).__name__}, which the compiled code around it cannot handle\n"
                "hint: move the `try` or `with` into the function that `ab.eager` marks"
            ) from error
        direct = set(map(id, values_in((args, kwargs), torch.Tensor)))  # `marked` has looked at these.
        pairs = zip(given, row, strict=True)
        if any(differs(old, x) for old, x in pairs if torch.is_tensor(x) and id(x) not in direct):
            marked.note_write()
        shared, found = ndarrays.shareable(result.value), [None] * len(self._types)
        try:
            if marked.writes and not self.written and not wrote_before:
                raise matching.Mismatch("is fine, but it wrote to an argument")
            if self.shape:
                self._match(shared, found)
        except matching.Mismatch as mismatch:
            raise Error(
                f"`{marked.name}` acted unlike its earlier calls: its result {mismatch}. The next call allows for it"
            ) from None
        if arguments.has_changed_objects() or any(watch.has_changed() for watch in watches):
            raise Error(
                f"`{marked.name}` changed a value that the compiled code around it uses; return the new value instead"
            )
        if self.changes_arguments_later and _are_kept(arguments, references):
            raise CaptureError(
                f"`{marked.name}` keeps a list, a dict or an object that the compiled code changes afterwards\n"
                "hint: keep a copy of it"
            )
        return result, shared, found


def _are_kept(arguments: Watch, before: list[int]) -> bool:
    if any(map(operator.gt, arguments.references(), before)):
        gc.collect()
    return any(map(operator.gt, arguments.references(), before))


def _copy(operand: Any, has_history: bool, sources: Sequence[Any]) -> Any:
    if type(operand) is list and has_history:
        return [_copy(item, has_history, sources) for item in operand]
    return histories.copy_for_python(operand, has_history, sources) if torch.is_tensor(operand) else operand


def _mark_state(places: Iterable[int]) -> None:
    """The early commits of these results stand for tensors with a history."""
    for writer in under_way.writers if (under_way := CALL.get()) else ():
        for x in values_in([writer.stored.get(place) for place in places], torch.Tensor):
            if not (x.requires_grad or x.is_inference()):
                histories.make_dead_end(x)


def _require_known(marked: Marked, weights: list[torch.Tensor]) -> None:
    known = set(map(id, weights))
    if any(id(x) not in known and x.requires_grad for x in marked.living_weights()):
        marked.revision += 1
        raise CaptureError(
            f"`{marked.name}` uses a tensor that requires grad, is not among its arguments, and was not there when the "
            "graph was made, so its gradient would be lost\nhint: pass it as an argument, or call again under `ab.jit`"
        )
    if any(map(private.has_hooks, weights)):
        raise CaptureError(f"`{marked.name}` uses a tensor that has a gradient hook\nhint: pass it as an argument")
