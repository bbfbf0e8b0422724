"""Once the graph is whole: checks each `backward()` against the finished loops, and finds what the results still need.

A result whose history a backward pass has used up leaves the graph detached, and so does a leaf if nothing else has a
history. A training step is then no node of PyTorch's tape at all, and saves nothing for it.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from anabranch.capture.interpreter.signals import Refusal, Restart
from anabranch.capture.pytorch import ambient
from anabranch.capture.pytorch.identity import Flows
from anabranch.capture.training import sources, variables
from anabranch.capture.training.records import Ending, Returned, Spent, Variable
from anabranch.capture.training.tape import REQUIRES_GRAD, Tape, Trace
from anabranch.ir import Location, Node, Region, Value, ops, structure
from anabranch.ir.derivatives import follow_leaves, is_leaf_mark
from anabranch.ir.types import loosen

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine
    from anabranch.capture.world.outputs import Outputs

_FLAWS = {
    "freed": ("may go a second time through what the one at {} has freed", "pass `retain_graph=True`, or detach"),
    "overwritten": ("needs a tensor that is changed in place at {}", "change it afterwards, or use a `.clone()`"),
    "sparse": ("would give the sparse gradient of {}, and a graph has only dense tensors", "pass `sparse=False`"),
}


def _refuse(m: Machine, location: Location | None, cause: str, remedy: str) -> NoReturn:
    m.location = location
    raise Refusal(cause, remedy)


def _checked_tape(m: Machine) -> Tape:
    passes, heard = m.training.backward, list[tuple[Node, Trace]]()
    frees = {node: each.frees for node, each in passes.items()}
    tape = Tape(m.module, sources.input_flags(m), frees, lambda *event: heard.append(event))
    tape.run(m.module.main.nodes)
    for node, trace in heard:
        if trace.flaw:
            cause, remedy = _FLAWS[trace.flaw.kind]
            what = "`backward()`" if node in passes else "gradient"
            _refuse(m, node.location, f"this {what} {cause.format(trace.flaw.location)}", remedy)
        _, asked, certain, visible, known = passes[node]
        reached = set(sources.reached(m, tape, trace.may))
        for x in reached.intersection(tape.behind):
            m.training.variables[x].has_gradient = True
            if x in asked and tape.behind[x].may & REQUIRES_GRAD:
                cause = "this tensor may already require grad, and then it does not become a leaf"
                _refuse(m, x.node.location, cause, "call `detach()` first")  # type: ignore[union-attr]
        ends = {x for x in reached if x not in tape.behind or not tape.behind[x].must & REQUIRES_GRAD}
        missed = {x for x in ends - asked if x in visible or (x in tape.inputs and x not in known)}
        if missed or not certain <= set(tape.sources_in(trace.must)):
            if m.plan.doubts_backward:
                cause = "this `backward()` reaches a leaf that only later iterations of the loop use"
                _refuse(m, node.location, cause, "use that leaf before the loop, or call `backward()` after it")
            m.plan.doubts_backward = True
            raise Restart
    for x, write in tape.written.items():
        if any(x in each.asked for each in passes.values()):
            cause = "a leaf that requires grad is changed in place"
            _refuse(m, write.location, cause, "change it under `torch.no_grad()`")
    return tape


def _detached(x: Value) -> Value:
    if x.is_tensor:
        return ops.detach(x)
    empty = ops.list_new(item=loosen(x.type.item))
    return structure.count_up(
        ops.list_len(x), [empty], lambda place, items: [ops.list_append(items, _detached(ops.list_get(x, place)))]
    )[0]


def _returned_leaf(m: Machine, y: Value, flows: Flows) -> Variable | None:
    variable = m.training.variables.get(variables.resolved(m, y))
    if variable is not None and m.is_visible(variable.tensor):
        return variable
    for x in flows.origins(y):
        if (variable := m.training.variables.get(x)) and (variable.has_gradient or variable.is_parameter):
            cause = "a leaf that is made here leaves the call through a run-time branch, loop or list"
            _refuse(m, variable.tensor.node.location, cause, "return its `detach()`, and its `.grad` if you need that")  # type: ignore[union-attr]
    return None


def _attributes(m: Machine, variable: Variable) -> tuple[Any, Any]:
    return m.heap.read(variable, "requires_grad"), m.heap.read(variable, "grad")


def _computed_results(m: Machine) -> dict[Value, list[int]]:
    places = defaultdict(list)
    for place, y in enumerate(m.module.main.results):
        if not y.is_scalar and y not in m.outside.by_value:
            places[y].append(place)
    return places


def _spent_results(m: Machine, tape: Tape, leaves: set[int]) -> tuple[list[Spent], bool]:
    """With whether any other result, apart from the leaves at these places, has a history."""
    results, spent, has_history = m.module.main.results, [], False
    for y, places in _computed_results(m).items():
        trace = tape[y]
        if places[0] in leaves or not sources.reached(m, tape, trace.may):
            continue
        is_certain = trace.each & REQUIRES_GRAD or m.plan.portable
        if trace.is_spent and (is_certain or y.is_tensor):
            spent.append(Spent(places, None if is_certain else len(results)))
            results += [] if is_certain else [ops.requires_grad(y)]
        else:
            has_history = True
    return spent, has_history


def _gives_inputs_a_history(m: Machine, tape: Tape) -> bool:
    written = (x for x in tape.inputs if x in tape.written or tape[x].may & ~(tape.bits[x] | REQUIRES_GRAD))
    return any(sources.reached(m, tape, tape[x].may | tape.bits[x]) for x in written)


def _watch_inputs(m: Machine, inputs: list[Value], as_leaves: bool) -> None:
    """A gradient names such a variable, whatever has been written to the tensor since."""
    main = m.module.main
    with m.inside(Region(), closed=True) as marks:
        watched = {x: ops.watch(x, leaf=True) if as_leaves else ops.watch(x) for x in inputs}
    Region([], main.nodes).substitute(watched)
    main.nodes[:0] = marks.nodes


def _know_flags_in_inference_mode(m: Machine) -> None:
    """There the run is told of no input that requires grad, but a view still shows the flag of its base."""
    asks = any(node.op is ops.requires_grad for node in m.module.walk())
    if asks and not m.plan.portable and ambient.setting(m, torch.is_inference_mode_enabled):
        _watch_inputs(m, [x for x in m.module.main.params if x.is_tensor and sources.requires_grad(m, x)], True)


def finish(m: Machine, outputs: Outputs) -> Ending | None:
    """None if the call is to PyTorch's tape like any other."""
    main, made = m.module.main, m.training.variables.values()
    if not m.training.backward and not any(each.has_gradient or each.is_parameter for each in made):
        if {ops.gradient, ops.write} <= {node.op for node in m.module.walk()}:
            _checked_tape(m)
        _know_flags_in_inference_mode(m)
        return None
    tape, flows = _checked_tape(m), Flows(m.module)
    with m.inside(main):
        leaves = [
            Returned(places, outputs.pattern(_attributes(m, variable)), variable.is_parameter)
            for y, places in _computed_results(m).items()
            if not m.plan.portable and (variable := _returned_leaf(m, y, flows))
        ]
        spent, has_history = _spent_results(m, tape, {leaf.places[0] for leaf in leaves})
        is_off_tape = not (has_history or m.plan.portable or _gives_inputs_a_history(m, tape))
        for places, *_ in (*spent, *(leaves if is_off_tape else ())):
            y = _detached(main.results[places[0]])
            for place in places:
                main.results[place] = y
    asks = any(node.op is ops.requires_grad for node in m.module.walk())
    for function in m.module.functions.values():
        follow_leaves(function)
    inputs = {x for each in m.training.backward.values() for x in each.asked}
    if is_off_tape and asks:  # The run is told of no input that requires grad, so the graph has to know them.
        inputs.update(x for x in tape.inputs if x.is_tensor and sources.requires_grad(m, x))
    elif is_off_tape:
        for node in filter(is_leaf_mark, m.module.walk()):
            node.attrs = {}
    _watch_inputs(m, [x for x in main.params if x in inputs], is_off_tape and asks)
    return Ending(is_off_tape, spent, leaves)
