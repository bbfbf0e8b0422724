"""`backward()` and `torch.autograd.grad`. Each is one `gradient` node.

That of `backward()` is for the leaves that the outputs lead back to, and the updates of their `.grad` follow it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from anabranch.capture.builtins import dicts
from anabranch.capture.builtins.registry import builtin
from anabranch.capture.flow import packing
from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.prelude import optimisers as prelude
from anabranch.capture.pytorch import ambient, autograd, leaves, unrecorded
from anabranch.capture.pytorch.identity import passes_on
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
        message = "grad can be implicitly created only for scalar outputs"
        m.emit(lambda: structure.require(ops.apply("eq", ops.product(y.shape), 1), RuntimeError, message))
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
    if (given := m.outside.by_value.get(m.identities.as_given(x))) is None or not torch.is_tensor(given.example):
        return ()
    source = given.source.step(given.source.path.attribute(table), f".{table}")
    found = m.outside.adopt(getattr(given.example, table), source._replace(argument=False))
    return () if found is None else tuple(dicts.entries(m, found).values())


def _detect_anomaly(m: Machine, gradients: Sequence[Value]) -> None:
    """Eager tests the result of each step of the pass. The graph tests those of the whole pass."""
    if not m.plan.portable and m.outside.answer(torch.is_anomaly_enabled):
        for gradient in gradients if m.outside.answer(torch.is_anomaly_check_nan_enabled) else ():
            calls.call(m, prelude.require_no_nan, (gradient,))


def _like(gradient: Value, x: Value) -> Value:
    """Eager gives a new `.grad` the strides of its leaf."""
    return ops.arranged(gradient, ops.detach(x), rule="unless gaps") if x.rank > 1 else gradient


def _accumulate(m: Machine, x: Value, gradient: Value, keeps_history: bool) -> None:
    before, after = (_hooks(m, x, table) for table in private.TENSOR_HOOK_TABLES)

    def add(gradient: Value, old: Value | None) -> None:
        if old is None:
            variables.store_gradient(m, x, gradient if keeps_history else _like(gradient, x))
        elif keeps_history:
            variables.store_gradient(m, x, old + gradient)
        else:
            alias = ops.detach(old)
            ops.write(alias, alias + gradient, tracked=False)

    changed = calls.call(m, prelude.run_gradient_hooks, (before, gradient, keeps_history)) if before else gradient
    m.each(changed, lambda g: m.each(variables.gradient(m, x), functools.partial(add, g)))
    if after:
        calls.call(m, prelude.run_accumulation_hooks, (after, x, keeps_history))


def _go_backward(m: Machine, outputs: list[Value], retains: bool) -> None:
    regions = [region for region, _ in m.scopes]
    late_reads.check(m, regions)
    reached = set(() if retains else outputs)
    for node in (node for region in reversed(regions) for node in reversed(region.nodes)):
        if node.op is not ops.detach and not reached.isdisjoint(node.results):
            reached.update(x for x in node.inputs() if not x.is_scalar)
            m.training.freed.update(node.walk())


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
    visible = {
        x for x in visible if not m.is_frozen(x) and m.heap.get((id(m.ambient), ("requires_grad", x))) is not False
    }
    asked = [x for x in reached if x in visible]
    certain = set() if is_unsure else set(tape.sources_in(trace.must)).intersection(asked)
    certain -= set(m.boundary.sometimes_leaves)
    seeds = [_seed(m, y, g) for y, g in zip(outputs, given, strict=True)]
    _go_backward(m, outputs, retains)
    named = asked or [ops.watch(ops.detach(outputs[0]))]  # The node also marks where the history is freed.
    options = {"flags": True} if len(certain) < len(asked) else {}
    found = ops.gradient(*outputs, *seeds, *named, outputs=len(outputs), **options)
    m.training.backward[found[0].node] = Backward(not retains, set(asked), certain, visible, set(tape.bits))
    _detect_anomaly(m, found[: len(asked)])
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


def _reaches(m: Machine, outputs: list[Value], x: Value) -> bool | None:
    """Whether the outputs were computed from `x`. None where only a run can tell."""
    pending, seen, is_sure = [(y, True) for y in outputs], set(), True
    while pending:
        value, is_certain = entry = pending.pop()
        if entry in seen or value.is_scalar:
            continue
        seen.add(entry)
        if (value is x and is_certain) or value.made_by(ops.gradient):
            return True  # Eager's gradients depend on tensors whose derivative is zero, and a graph's need not.
        is_sure &= value is not x and (value.node is not None or value.name is not None)
        if value.node is not None and value.node.op is not ops.detach:
            pending += [(other, is_certain and not passes_on(value.node)) for other in value.node.inputs()]
    used = {node.op for region, _ in m.scopes for node in region.walk()}
    return False if is_sure and ops.write not in used else ops.gradient in used or None


def _require_whole_history(m: Machine, ys: list[Value], xs: list[Value]) -> None:
    """The graph cannot see that one of its inputs was computed from another."""
    if any(x in m.outside.by_value for x in xs):
        for found in m.outside.inputs:
            is_tensor = found.value.is_tensor and isinstance(found.example, torch.Tensor | None)
            if is_tensor and [found.value] != xs:
                is_leaf = m.outside.ask(found.value, "is_leaf", "has a history now")
                if not is_leaf and _reaches(m, ys, found.value) is not False:
                    cause = f"`{found.source.label}` was computed outside, perhaps from an input of this gradient"
                    raise Refusal(cause, "detach it, or compute it inside the compiled function")


@builtin(torch.autograd.grad)
def _grad(
    m: Machine,
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: Any = None,
    create_graph: Any = False,
    only_inputs: Any = True,
    allow_unused: Any = None,
    is_grads_batched: Any = False,
    materialize_grads: Any = False,
) -> tuple[Any, ...]:
    if is_grads_batched:
        raise Refusal("`is_grads_batched` is not supported", "use `ab.batch` around `ab.grad`")
    ambient.track_gradients(m)
    ys, xs, create_graph = autograd.several(m, outputs), autograd.several(m, inputs), m.decide(create_graph)
    given = [None] * len(ys) if grad_outputs is None else autograd.several(m, grad_outputs)
    seeds = [_seed(m, y, None) if seed is None else seed for y, seed in zip(ys, given, strict=True)]
    _require_whole_history(m, ys, xs)
    if any(unrecorded.is_view(m, x) for x in xs):
        cause = "a gradient is taken by a view that was made under `no_grad`, which eager takes for unused"
        raise Refusal(cause, "call `detach().requires_grad_()` on the view")
    used: list[Any] = [materialize_grads or _reaches(m, ys, x) for x in xs]
    _go_backward(m, ys, bool(create_graph or retain_graph))
    found = ops.gradient(*ys, *seeds, *xs, outputs=len(ys), **({"flags": True} if None in used else {}))
    _detect_anomaly(m, found[: len(xs)])
    used = [found[len(xs) + place] if flag is None else flag for place, flag in enumerate(used)]
    for flag in () if allow_unused else used:
        message = "One of the differentiated Tensors appears to not have been used in the graph."
        m.emit(functools.partial(structure.require, flag, RuntimeError, message))

    def result(x: Value, gradient: Value) -> Any:
        hooks = _hooks(m, x, private.TENSOR_HOOK_TABLES[0])
        gradient = gradient if create_graph else ops.detach(gradient)
        return calls.call(m, prelude.run_gradient_hooks, (hooks, gradient, create_graph)) if hooks else gradient

    return tuple(
        m.fork(flag if allow_unused else True, functools.partial(result, x, gradient), lambda: None)
        for x, gradient, flag in zip(xs, found, used, strict=False)
    )
