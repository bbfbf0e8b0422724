"""The forward and backward modules of a program that PyTorch's autograd calls one after the other."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from anabranch.autodiff import adjoints, replay
from anabranch.autodiff.flow import Flow, merged
from anabranch.autodiff.reverse import Reverser, whole
from anabranch.autodiff.sweep import Sweep, flat_types
from anabranch.autodiff.variables import Variable, promote
from anabranch.errors import CaptureError
from anabranch.ir import BOOL, Module, Node, Region, Value, ops, structure
from anabranch.ir.derivatives import is_differentiable, is_linear
from anabranch.ir.rewrite import Rewriter
from anabranch.ir.types import instantiate, loosen
from anabranch.passes.memory.aliases import closure

_REDONE = (ops.const, ops.constant, ops.full, ops.iota, ops.undefined, ops.permute, ops.unsqueeze, ops.expand)
_MAY_SHARE = {ops.to_device, ops.sum_to, ops.keep_history, ops.custom_gradient}


@dataclass(frozen=True)
class Split:
    """An adjoint crosses as its parts and then its flag. Those of the probes go in and come out after the others."""

    forward: Module  # Gives the program's results, logs of its draws, and residuals.
    backward: Module  # Takes the residuals and an adjoint for each of `outputs`. Gives one for each of `inputs`.
    inputs: dict[int, int]  # The places of the inputs that get a gradient, each with its depth in lists.
    outputs: dict[int, int]  # Likewise, the results that depend on them.
    results: int
    logs: int
    shared: tuple[int, ...]  # The inputs whose memory a residual may be.
    read: dict[int, tuple[int, ...]]  # For each of `outputs`, those of them that its gradient may depend on.


def _with_main(module: Module, name: str) -> Module:
    return Module({**module.functions, "main": module.functions[name]})


def _reverse(
    module: Module, results: int, wanted: Sequence[bool], probe_count: int
) -> tuple[Region, dict[int, int], dict[int, int]]:
    """Backward code for "main", with the adjoints as its parameters."""
    main, reverser = module.main, Reverser(module)
    scope, probes = whole(main), main.params[len(wanted) :][:probe_count]
    active = reverser.activity(scope, [*(x for x, want in zip(main.params, wanted, strict=False) if want), *probes])
    inputs = {place: x for place, x in enumerate(main.params[: len(wanted)]) if x in active}
    outputs = {place: y for place, y in enumerate(main.results[:results]) if y in active}
    given = [Value(instantiate(type_)) for type_ in flat_types([*outputs.values(), *probes])]
    ends = [*inputs.values(), *probes]

    def seed(sweep: Sweep) -> None:
        rest = iter(given)
        for y in outputs.values():
            adjoint = adjoints.unflatten(rest, y.type)
            assert adjoint is not None
            if y.is_tensor:
                adjoint.tensor.type = y.type
            sweep.add(y, adjoint.assumed() if len(outputs) == 1 else adjoint)
        for probe in probes:
            sweep.add(probe, adjoints.unflatten(rest, probe.type))

    backward = reverser.backward(scope, active, ends, seed, lambda sweep: sweep.harvest(ends))
    backward.params = given
    depths = [{place: adjoints.depth(x.type) for place, x in values.items()} for values in (inputs, outputs)]
    return backward, depths[0], depths[1]


def split(module: Module, wanted: Sequence[bool], probes: int = 0) -> Split:
    """`wanted` has an entry for each input but the last, which are that many lists of `probes`."""
    original, module, results = module, promote(module), len(module.main.results)
    recorder, logs = replay.recording(module, "main")
    module = _with_main(module, recorder)
    backward, inputs, outputs = _reverse(module, results, wanted, probes)
    _redo_cheap_values(backward)
    tapes = [y for node in module.main.nodes for y in node.results if isinstance(y, Variable) and y.is_list]
    residuals = list(dict.fromkeys([*backward.free_values(), *tapes]))
    first = len(module.main.results)
    module.main.results += residuals
    forward = promote(module)
    made = forward.main.results
    seeds = [
        type_
        for place in outputs
        for type_ in (adjoints.flat_types(made[place].type) if outputs[place] else [made[place].type, BOOL])
    ]
    backward.params[:0] = residuals
    types = [*(value.type for value in made[first:]), *seeds, *flat_types(forward.main.params[len(wanted) :])]
    shared = tuple(sorted(_Memory(Flow(forward, ())).inputs_under(made[first:])))
    read = dict.fromkeys(outputs, shared)
    if len(outputs) > 1:
        memory = _Memory(Flow(original, [*wanted, *[True] * probes]))
        read = {place: tuple(sorted(memory.read_for(place).intersection(shared))) for place in outputs}
    module.functions["main"] = backward
    return Split(forward, promote(module, "main", types), inputs, outputs, results, len(logs), shared, read)


class _ThroughResults(Rewriter):
    """A gradient of a gradient goes to the tensor that the caller has for a tap. An empty probe stands for none."""

    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        if node.op is not ops.tap:
            return super().node(node, operands)
        x, number, probes = operands
        flat = ops.list_get(probes, number)
        found = structure.branch(
            flat.size(0) > 0, lambda: [ops.keep_history(x, ops.reshape(flat, *x.shape))], lambda: [x]
        )
        self.bind(node.operands[:1], found)  # Where an operation's gradient reads its result, that is this tensor too.
        return found


def pullback(module: Module, wanted: Sequence[bool], probes: int = 0) -> Module:
    """One differentiable module for the backward pass of `split`, which runs the forward pass again without effects.

    It takes the program's inputs, the logs and the adjoints, and gives what `Split.backward` gives. The lists of probes
    hold a flat tensor for each tap that ran.
    """
    module, results = promote(module), len(module.main.results)
    if replay.calls_python(module, "main"):
        raise CaptureError("create_graph=True cannot pass through a call into Python that has an effect")
    module = _with_main(module, replay.replaying(module, "main"))
    main, (backward, _, _) = module.main, _reverse(module, results, wanted, probes)
    main.params += backward.params
    main.nodes += backward.nodes
    main.results = backward.results
    module = promote(module, "main", [loosen(x.type) if x in backward.params else x.type for x in main.params])
    return _ThroughResults(module).run() if probes else module


def _redo_cheap_values(backward: Region) -> None:
    """Literals and views are made again in the backward module, rather than handed over."""
    while redone := [x for x in backward.free_values() if x.node is not None and x.node.op in _REDONE]:
        copies = {}
        for value in redone:
            assert value.node is not None
            node = Node(value.node.op, list(value.node.operands), value.node.attrs, value.node.location)
            copies[value] = Value(value.type, node)
            node.results = [copies[value]]
            backward.nodes.insert(0, node)
        rest = Region([], backward.nodes[len(redone) :], backward.results)
        rest.substitute(copies)
        backward.results = rest.results


class _Memory:
    """Which inputs a value may share memory with."""

    def __init__(self, flow: Flow) -> None:
        nodes = (node for node in flow.module.walk() if not node.regions and _may_share(node))
        self.flow, self.edges = flow, merged(flow.handed, {y: node.operands for node in nodes for y in node.results})

    def inputs_under(self, values: Iterable[Value]) -> set[int]:
        found = closure((value for value in values if not value.is_scalar), self.edges)
        return {place for place, x in enumerate(self.flow.module.main.params) if x in found and not x.is_scalar}

    def read_for(self, result: int) -> set[int]:
        made = (y.node for y in self.flow.behind([self.flow.module.main.results[result]]) if y in self.flow.computed)
        operands = ((x, is_linear(node)) for node in made if node is not None for x in node.operands)
        return self.inputs_under(x for x, linear in operands if not (linear and is_differentiable(x.type)))


def _may_share(node: Node) -> bool:
    if node.op is ops.cast:
        return node.result.dtype is node.operands[0].dtype
    return node.op.view or node.op in _MAY_SHARE or (node.op is ops.concat and len(node.operands) == 1)
