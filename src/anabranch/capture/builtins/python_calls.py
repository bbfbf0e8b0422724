"""`ab.eager`: functions that the graph calls as Python, in program order."""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from anabranch import torchlib
from anabranch.capture.builtins import dicts
from anabranch.capture.builtins.python_results import Forms, Result
from anabranch.capture.builtins.registry import builtin, inspects
from anabranch.capture.flow import abstract, failures, packing
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.pytorch import autograd, functions, hooks, tensors  # noqa: F401
from anabranch.capture.pytorch.weights import PythonCall, hidden_leaves
from anabranch.capture.world import patterns, texts
from anabranch.errors import CaptureError, Error
from anabranch.ir import DType, Value, ops, sizes, types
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


CALL: ContextVar[Call | None] = ContextVar("call", default=None)


class ResultUnknown(BaseException):
    """The graph needs the type of a result, and the function has never been called."""


def _is_plain(x: torch.Tensor) -> bool:
    is_dense = x.layout is torch.strided and not (x.is_nested or x.is_quantized or x.is_meta or x.is_neg())
    return is_dense and type(x) in (torch.Tensor, torch.nn.Parameter) and not private.active_tool()


class Marked:
    """A function, and what its calls have shown of it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, getattr(function, "__qualname__", type(function).__name__)
        self.results, self.exact_results = Forms(any_string=True), Forms(any_string=False)
        self.writes = False  # To a tensor among its arguments.
        self.weights: dict[int, weakref.ref[torch.Tensor]] = {}  # Other leaves that its results depend on, by id.
        self.has_recorded = False  # Whether it has run with gradients, as it must to show those.
        self.revision = 0

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.observed_call(args, kwargs).value

    def observed_call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Result:
        given = list(values_in((args, kwargs), torch.Tensor))
        versions = list(map(private.version, given))
        # A write through `.data` or NumPy leaves the version alone.
        before = [(x, x.detach().clone()) for x in given if not self.writes and _is_plain(x)]
        result = Result([self.function(*args, **kwargs)])
        self.note(result)
        writes = self.writes or versions != list(map(private.version, given))
        writes = writes or any(x.shape != old.shape or changed_elements(old, x).any() for x, old in before)
        self.revision += writes != self.writes
        self.writes = writes
        self.has_recorded |= torch.is_grad_enabled()
        if leaves := hidden_leaves(values_in(result.leaves, torch.Tensor), given):
            self.weights = {
                id(x): weakref.ref(x) for each in (*self.weights.values(), *leaves) if (x := each()) is not None
            }
        return result

    def note(self, result: Result) -> None:
        self.results.add(result)
        self.exact_results.add(result)

    def living_weights(self) -> list[torch.Tensor]:
        """A leaf that a call made for itself goes with that call's result."""
        return [x for each in list(self.weights.values()) if (x := each()) is not None]


marked_for = functools.lru_cache(256)(Marked)  # Marking a function again keeps what is known of it.


def eager(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark `function` to be called as Python when the graph runs, in program order."""
    marked = marked_for(function) if isinstance(function, Hashable) else Marked(function)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return marked.call(*args, **kwargs)

    return wrapper


inspects(eager)


def example_of(m: Machine, leaf: Value) -> Any:
    if leaf.is_list:
        return []
    if leaf.is_scalar:
        return m.example(leaf) or leaf.type.kind(1)
    shape = [sizes.substitute(dim, m.outside.examples) for dim in leaf.type.shape]
    return torch.ones(
        [dim if isinstance(dim, int) else 2 for dim in shape],
        dtype=torchlib.to_torch_dtype(leaf.dtype),
        device=leaf.device,
    )


class _Input(NamedTuple):
    position: int
    is_detached: bool


def _as_input(m: Machine, x: Value) -> _Input | None:
    detach = x.made_by(ops.detach)
    given = m.outside.by_value.get(detach.operands[0] if detach else x) if x.is_tensor else None
    return given and _Input([each.value for each in m.outside.inputs].index(given.value), detach is not None)


def _callers_tensors(operands: Sequence[Any], inputs: dict[int, _Input]) -> dict[int, torch.Tensor]:
    """Python gets the very tensor for an input, unless the graph has newer contents for it."""
    found: dict[int, torch.Tensor] = {}
    if (under_way := CALL.get()) is None:
        return found
    for place, (position, is_detached) in inputs.items():
        x, real = operands[place], under_way.inputs[position]
        if x.data_ptr() == real.data_ptr() or torch.equal(x, real):
            found[place] = real.detach() if is_detached else real
    return found


def _runner(
    marked: Marked,
    call: p.Pattern,
    shape: abstract.AbstractValue,
    written: list[int],
    inputs: dict[int, _Input],
    weights: list[torch.Tensor] | None,
    trains: bool,
    awaited: tuple[type[BaseException], ...],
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
        lengths = [
            (x, len(x)) for x in (*args, *kwargs.values()) if type(x) in (list, dict, set) and id(x) not in outer
        ]
        observer = (under_way := CALL.get()) and under_way.observe
        before, wrote_before = observer and observer(), marked.writes
        try:
            with torch.set_grad_enabled(weights is not None):
                result = marked.observed_call(args, kwargs)
        except Exception as error:
            if not isinstance(error, awaited):
                raise
            raise CaptureError(
                f"`{marked.name}` raised {type(error).__name__}, which the compiled code around it cannot handle\n"
                "hint: move the `try` or `with` into the function that `ab.eager` marks"
            ) from error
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
        if (observer and not matching.same(before, observer())) or any(len(x) != count for x, count in lengths):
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

    outer = {id(part.value) for part in p.walk(call) if isinstance(part, p.Const)}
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


@builtin(Marked.call)
def _call(m: Machine, marked: Marked, /, *args: Any, **kwargs: Any) -> Any:
    m.outside.identify(marked)
    call, leaves = patterns.of_value(m, (args, dicts.new(m, kwargs)), m.heap.is_fresh)
    hooks.require_removed(m, f"`{marked.name}` is called")
    discarded = m.activations[-1].discarded
    records = autograd.records(m)
    if records and not (marked.has_recorded or discarded or m.plan.portable):
        raise ResultUnknown(marked.name)
    seen = marked.exact_results if m.plan.fixes_strings else marked.results
    if seen.shape is None and not discarded:
        if not m.plan.portable:
            raise ResultUnknown(marked.name)
        try:
            with contextlib.redirect_stdout(io.StringIO()), torch.random.fork_rng(devices=[]):
                given, named = p.build(call, [example_of(m, leaf) for leaf in leaves])
                marked.call(*given, **named)
        except Exception as error:
            raise Refusal(f"the result of `{marked.name}` is not known", "call it once before the capture") from error
    shape = None if discarded else seen.shape
    if not discarded:
        m.heap.read(marked, "revision")
        m.heap.read(seen, "revision")
        m.gets_strings |= any(getattr(part, "kind", None) == texts.ANY_STRING.kind for part in abstract.walk(shape))
    written = [place for place, leaf in enumerate(leaves) if leaf.is_tensor] if m.heap.read(marked, "writes") else []
    contents: list[Any] = [types.loosen(leaves[place].type) for place in written]
    results = (*packing.leaf_types(shape, True), *contents, *(replace(each, dtype=DType.bool) for each in contents))
    trains = records and bool(results) and not m.plan.portable
    weights = marked.living_weights() if trains else []
    operands = [x if records or not x.is_tensor else ops.detach(x) for x in leaves]
    operands += [tensors.outside_tensor(m, x) for x in weights]
    inputs = {place: each for place, x in enumerate(leaves) if (each := _as_input(m, x))}
    inputs = {} if written or m.plan.portable else inputs
    with failures.out_of_reach(m) as awaited:
        run = _runner(marked, call, shape, written, inputs, weights if records else None, trains, awaited)
        function = PythonCall(run, dict(enumerate(weights, len(leaves))))
        found = m.emit(lambda: ops.opaque(*operands, name=marked.name, function=function, results=results, effect=True))
    m.calls_python = True
    m.boundary.python_is_called()
    m.work += 1
    for number, place in enumerate(written, len(found) - 2 * len(written)):
        ops.write(leaves[place], found[number], found[number + len(written)], tracked=records, masked=True)
    if shape is None:
        return None
    return packing.realise(m.heap, packing.fill(shape, iter(found), True), copied=seen.is_kept)
