"""`backward()`: one `gradient` node for the leaves that the outputs lead back to, and the updates of their `.grad`."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from anabranch.capture.builtins import dicts
from anabranch.capture.builtins.registry import builtin
from anabranch.capture.flow import packing
from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.prelude import optimisers as prelude
from anabranch.capture.pytorch import ambient, autograd, leaves
from anabranch.capture.training import late_reads, sources, variables
from anabranch.capture.training.records import Backward
from anabranch.capture.training.tape import REQUIRES_GRAD, Tape
from anabranch.ir import Value, ops, structure
from anabranch.torchlib import private
from anabranch.torchlib.arguments import same_shape
from anabranch.torchlib.promotion import cast

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


def _seed(m: Machine, y: Value, given: Any) -> Value:
    if given is None:
        m.emit(functools.partial(autograd.require_one_element, y))
        if y.dtype.is_complex:
            m.throw(RuntimeError, "grad can be implicitly created only for real scalar outputs")
        return ops.full(1.0, *y.shape, dtype=y.dtype, device=y.device)
    if type(given) is not Value or not given.is_tensor:
        m.throw(TypeError, "gradients can be either Tensors or None")
    fits = given.rank == y.rank and same_shape(given.shape, y.shape)
    m.emit(lambda: structure.require(fits, RuntimeError, "Mismatch in shape between a gradient and its output"))
    return cast(given, y.dtype)


def _named_inputs(m: Machine, tape: Tape, inputs: Any) -> set[Value]:
    named = set()
    for x in autograd.several(m, inputs):
        x = variables.resolved(m, x)
        x = m.training.variables[x].tensor if x in m.training.variables else x
        if leaves.known_requires_grad(m, x) is False:
            m.throw(RuntimeError, "can't retain_grad on Tensor that has requires_grad=False")
        if x not in tape.bits or not sources.is_leaf(m, tape, x):
            raise Refusal("one of the `inputs` of `backward()` is not a leaf", "use `torch.autograd.grad`")
        named.add(x)
    if not named:
        m.throw(RuntimeError, "`inputs` argument to `backward()` cannot be empty.")
    return named


def _hooks(m: Machine, x: Value, table: str) -> tuple[Any, ...]:
    if (given := m.outside.by_value.get(x)) is None:
        return ()
    source = given.source.step(given.source.path.attribute(table), f".{table}")
    found = m.outside.adopt(getattr(given.example, table), source._replace(argument=False))
    return () if found is None else tuple(dicts.entries(m, found).values())


def _accumulate(m: Machine, x: Value, gradient: Value, keeps_history: bool) -> None:
    before, after = (_hooks(m, x, table) for table in private.TENSOR_HOOK_TABLES)

    def add(gradient: Value, old: Value | None) -> None:
        if old is None or keeps_history:
            variables.store_gradient(m, x, gradient if old is None else old + gradient)
        else:
            alias = ops.detach(old)
            ops.write(alias, alias + gradient, tracked=False)

    changed = calls.call(m, prelude.run_gradient_hooks, (before, gradient, keeps_history)) if before else gradient
    m.each(changed, lambda g: m.each(variables.gradient(m, x), functools.partial(add, g)))
    if after:
        calls.call(m, prelude.run_accumulation_hooks, (after, x, keeps_history))


@builtin(torch.autograd.backward)
def _backward(
    m: Machine,
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: Any = None,
    create_graph: Any = False,
    *,
    inputs: Any = None,
) -> None:
    ambient.track_gradients(m)
    outputs, create_graph, inputs = autograd.several(m, tensors), m.decide(create_graph), m.concrete(inputs)
    retains = create_graph if m.concrete(retain_graph) is None else m.decide(m.concrete(retain_graph))
    given = [None] * len(outputs) if m.concrete(grad_tensors) is None else autograd.several(m, grad_tensors)
    if len(given) != len(outputs):
        m.throw(RuntimeError, f"got {len(outputs)} tensors and {len(given)} gradients")
    tape = sources.tape_so_far(m)
    trace, is_unsure = tape.of_all(outputs), m.plan.doubts_backward and len(m.scopes) > 1
    visible = {x for x in tape.bits if m.is_visible(x)}
    reached = sources.reached(m, tape, -1 if is_unsure else trace.may)
    reached = [x for x in reached if x not in visible or sources.is_leaf(m, tape, x)]
    if not reached or not (is_unsure or all(tape[y].may & REQUIRES_GRAD for y in outputs)):
        if m.loops:
            raise Refusal("`backward()` is called on a tensor that does not require grad when this loop begins")
        m.throw(RuntimeError, "element 0 of tensors does not require grad and does not have a grad_fn")
    if inputs is not None:
        visible &= _named_inputs(m, tape, inputs)
    visible = {x for x in visible if not m.is_frozen(x)}
    asked = [x for x in reached if x in visible]
    certain = set() if is_unsure else set(tape.sources_in(trace.must)).intersection(asked)
    seeds = [_seed(m, y, g) for y, g in zip(outputs, given, strict=True)]
    late_reads.go_backward(m, outputs, not retains)
    named = asked or [ops.watch(ops.detach(outputs[0]))]  # The node also marks where the history is freed.
    options = {"flags": True} if len(certain) < len(asked) else {}
    found = ops.gradient(*outputs, *seeds, *named, outputs=len(outputs), **options)
    m.training.backward[found[0].node] = Backward(not retains, set(asked), certain, visible, set(tape.bits))
    flags = [x in certain or found[len(asked) + place] for place, x in enumerate(asked)]
    if not trace.must & REQUIRES_GRAD and len(asked) == len(reached):
        message = "element 0 of tensors does not require grad and does not have a grad_fn"
        m.emit(lambda: structure.require(packing.any_of(flags), RuntimeError, message))
    for x, gradient, flag in reversed(list(zip(asked, found, flags, strict=False))):
        gradient = gradient if create_graph else ops.detach(gradient)
        m.fork(flag, functools.partial(_accumulate, m, x, gradient, create_graph), lambda: None)


@builtin(torch.Tensor.backward)
def _backward_method(
    m: Machine, x: Value, gradient: Any = None, retain_graph: Any = None, create_graph: Any = False, inputs: Any = None
) -> None:
    _backward(m, x, gradient, retain_graph, create_graph, inputs=inputs)
