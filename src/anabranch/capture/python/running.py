"""Makes a call of a marked function while the graph runs, and checks that it kept to what the graph assumes."""

from __future__ import annotations

import contextlib
import gc
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from anabranch.capture import intrinsics
from anabranch.capture.flow import abstract, packing
from anabranch.capture.python.changes import Watch, constants_in
from anabranch.capture.python.marked import Marked, differs
from anabranch.capture.world import patterns
from anabranch.errors import CaptureError, Error
from anabranch.ir.explaining import explain
from anabranch.ir.interface import matching, ndarrays
from anabranch.ir.interface import patterns as p
from anabranch.ir.interface.nested import mapped
from anabranch.ir.ops.effects import Loans
from anabranch.torchlib import private
from anabranch.torchlib.arguments import values_in
from anabranch.torchlib.fallback import changed_elements

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


class Call(NamedTuple):
    """A call under `jit` that is under way."""

    inputs: Sequence[Any]
    observe: Callable[[], Any]  # Gives a summary of all that the graph has read from outside.
    writers: list[Any]  # The writer of its state, if it has one.

    def watch(self, is_thorough: bool) -> Watch:
        """Over the inputs, and the copies of its own values that the graph has put into the state so far."""
        values, closed = [x for x in self.inputs if isinstance(x, torch.Tensor)], set[int]()
        for writer in self.writers:
            closed.update(map(id, writer.objects))
            for place, value in writer.written.items():
                values.append(value)
                closed |= constants_in(writer.writes[place].pattern)
        return Watch(values, closed, tensors=True, is_thorough=is_thorough)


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


class Modes(NamedTuple):
    """What the program has switched at the place of a call. The graph has it built in, but Python must see it."""

    autocast: tuple[tuple[str, torch.dtype], ...]
    inference: bool | None
    requires_grad: dict[int, bool]  # By the position of the input.

    @classmethod
    def now(cls, m: Machine) -> Modes:
        autocast, inference = (m.concrete(m.heap.read(m.ambient, name)) for name in ("autocast", "inference"))
        switched = (pair for pair in enumerate(m.outside.inputs) if pair[1].value in m.training.switches)
        return cls(autocast, inference, {place: not m.is_frozen(given.value) for place, given in switched})

    @contextlib.contextmanager
    def entered(self, under_way: Call | None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.inference is not None:
                stack.enter_context(torch.inference_mode(self.inference))
            for device in dict(self.autocast + intrinsics.get_autocast()):
                dtype = dict(self.autocast).get(device)
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            for place, flag in self.requires_grad.items():
                if under_way and (x := under_way.inputs[place]).is_leaf:
                    stack.callback(x.requires_grad_, x.requires_grad)
                    x.requires_grad_(flag)
            yield


def runner(
    marked: Marked,
    call: p.Pattern,
    shape: abstract.AbstractValue,
    written: list[int],
    inputs: dict[int, Input],
    weights: list[torch.Tensor] | None,
    trains: bool,
    awaited: tuple[type[BaseException], ...],
    modes: Modes,
) -> Callable[..., Any]:
    """The last operands stand for the `weights`, which are None where no gradient passes through the call.

    It `trains` them unless it is part of a `Program`, whose own weights get no gradient either. A handler
    around the call waits for the `awaited` errors. The `inputs` are the operands that the caller has too, by place.
    """
    leaves = packing.leaf_types(shape, True)
    match = shape and matching.matcher(patterns.of_shape(shape, itertools.count()), leaves, numpy=False)

    def run(*operands: Any, loans: Loans | None, is_differentiated: bool = False) -> list[Any]:
        given = operands[: len(operands) - len(weights or ())]
        free = {place: each for place, each in inputs.items() if not (is_differentiated and given[place].requires_grad)}
        found, storages = call_python(given, _callers_tensors(given, free), bool(loans and loans.written))
        found = found if is_differentiated else mapped(torch.detach, found)
        if loans and loans.written:
            _require_unshared(marked, loans, storages, any(x.requires_grad for x in values_in(found, torch.Tensor)))
        if weights is not None and trains:
            _require_known(marked, weights)
        return found

    def call_python(given: Sequence[Any], real: dict[int, Any], is_watched: bool) -> tuple[list[Any], list[_Storage]]:
        row = [real[at] if at in real else x.clone() if torch.is_tensor(x) else x for at, x in enumerate(given)]
        originals = [row[place].detach().clone() for place in written]
        args, kwargs = p.build(call, row)
        under_way, wrote_before = CALL.get(), marked.writes
        before = under_way and under_way.observe()
        marked.runs += 1
        watches = [Watch((*args, *kwargs.values()), outer, tensors=False, is_thorough=False)]
        watches += [under_way.watch(is_thorough=marked.runs <= 2)] if under_way else []
        try:
            with modes.entered(under_way), torch.set_grad_enabled(weights is not None):
                result = marked.observed_call(args, kwargs)
        except Exception as error:
            if not isinstance(error, awaited):
                raise
            raise CaptureError(
                f"`{marked.name}` raised {type(error).__name__}, which the compiled code around it cannot handle\n"
                "hint: move the `try` or `with` into the function that `ab.eager` marks"
            ) from error
        direct = set(map(id, values_in((args, kwargs), torch.Tensor)))
        if any(
            differs(old, x) for old, x in zip(given, row, strict=True) if torch.is_tensor(x) and id(x) not in direct
        ):
            marked.note_write()
        found: list[Any] = [None] * len(leaves)
        shared = ndarrays.shareable(result.value)
        try:
            if marked.writes and not written and not wrote_before:
                raise matching.Mismatch("is fine, but it wrote to an argument")
            if match:
                match(shared, found)
        except matching.Mismatch as mismatch:
            raise Error(
                f"`{marked.name}` acted unlike its earlier calls: its result {mismatch}. The next call allows for it"
            ) from None
        if (under_way and not matching.same(before, under_way.observe())) or any(x.has_changed() for x in watches):
            raise Error(
                f"`{marked.name}` changed a value that the compiled code around it uses; return the new value instead"
            )
        contents = [row[place] for place in written]
        lent = [(place, x) for place, x in enumerate(row) if isinstance(x, torch.Tensor)]
        results = enumerate(found, len(given) + len(weights or ()))
        lent += [(place, x) for place, value in results for x in values_in(value, torch.Tensor)]
        pairs = zip(values_in(shared, np.ndarray), values_in(result.value, np.ndarray), strict=True)
        arrays = [*((x, x) for x in values_in(result.leaves, np.ndarray)), *pairs] if is_watched else []
        owners = {stand_in.ctypes.data: _owner_of(array) for stand_in, array in arrays}
        storages = [_Storage.of(place, x, place in real, owners) for place, x in lent if is_watched and x.numel()]
        return [*mapped(torch.clone, [*found, *contents]), *map(changed_elements, originals, contents)], storages

    outer = constants_in(call)
    return run


class _Storage(NamedTuple):
    """The memory of an operand or a result, as Python saw it."""

    place: int
    address: int
    reference: weakref.ref[Any]
    is_real: bool  # It is the caller's, so later writes show in it.

    @classmethod
    def of(cls, place: int, x: torch.Tensor, is_real: bool, owners: dict[int, Any]) -> _Storage:
        """`owners` has what holds the memory of each NumPy array among the results, by the address of its tensor."""
        owner = owners.get(x.data_ptr(), x)
        if isinstance(owner, np.ndarray):
            return cls(place, owner.ctypes.data, weakref.ref(owner), is_real)
        return cls(place, owner.untyped_storage().data_ptr(), weakref.ref(owner.untyped_storage()), is_real)


def _owner_of(array: np.ndarray) -> Any:
    if isinstance(array.base, np.ndarray):
        return _owner_of(array.base)
    return array.base if isinstance(array.base, torch.Tensor) else array


def _require_unshared(marked: Marked, loans: Loans, storages: list[_Storage], has_history: bool) -> None:
    """A tensor that the graph goes on to write has no other name. A result's history may keep any of them alive."""
    for place, address, reference, is_real in (each for each in storages if each.place in loans.written):
        may_be_kept = not (has_history or is_real)
        if may_be_kept and reference() is not None:
            gc.collect()
        others = (x for x in storages if x.place != place and not (is_real and x.is_real))
        has_twin = any(x.address == address and x.place in loans.needed for x in others)
        if has_twin or (may_be_kept and reference() is not None):
            how = "returned under a second name" if has_twin else "keeps"
            cause = f"this writes to a tensor that `{marked.name}` {how}"
            raise CaptureError(explain(cause, "clone it, there or before the write", loans.written[place]))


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
