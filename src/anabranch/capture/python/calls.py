"""Puts a call of a marked function into the graph, as an opaque node with an effect."""

from __future__ import annotations

import contextlib
import functools
import io
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from anabranch import torchlib
from anabranch.capture.arrays import foreign, held
from anabranch.capture.builtins import dicts
from anabranch.capture.builtins.registry import builtin
from anabranch.capture.flow import abstract, failures, packing
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.plan import NumPy
from anabranch.capture.python.marked import Marked, ResultUnknown
from anabranch.capture.python.running import Input, Modes, runner
from anabranch.capture.pytorch import autograd, functions, hooks, tensors  # noqa: F401
from anabranch.capture.pytorch.weights import PythonCall
from anabranch.capture.world import patterns, texts
from anabranch.ir import DType, Value, ops, sizes, types
from anabranch.ir.interface import patterns as p

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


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


def _as_input(m: Machine, x: Value) -> Input | None:
    detach = x.made_by(ops.detach)
    given = m.outside.by_value.get(detach.operands[0] if detach else x) if x.is_tensor else None
    return given and Input([each.value for each in m.outside.inputs].index(given.value), detach is not None)


def _constant(m: Machine, value: Any) -> p.Pattern:
    """An array that capture has computed would be a new one in each call, and the function may write to it."""
    if type(value) is np.ndarray and id(value) in m.outside.computed:
        held.prefer(m, NumPy.VALUES)
        return p.Const(foreign.read_only(value))
    m.outside.identify(value)
    return p.Const(value)


@builtin(Marked.call)
def _call(m: Machine, marked: Marked, /, *args: Any, **kwargs: Any) -> Any:
    m.outside.identify(marked)
    modes = Modes.now(m)
    given = (args, dicts.new(m, kwargs))
    call, leaves = patterns.of_value(m, given, m.heap.is_fresh, others=functools.partial(_constant, m))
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
                examples, named = p.build(call, [example_of(m, leaf) for leaf in leaves])
                marked.call(*examples, **named)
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
        run = runner(marked, call, shape, written, inputs, weights if records else None, trains, awaited, modes)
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
