"""The forward and backward modules of a program that PyTorch's autograd calls one after the other."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anabranch.autodiff import adjoints, replay
from anabranch.autodiff.activity import choices
from anabranch.autodiff.reverse import Reverser, whole
from anabranch.autodiff.sweep import Sweep
from anabranch.autodiff.tracking import Tracker
from anabranch.autodiff.variables import Variable, promote
from anabranch.errors import CaptureError
from anabranch.ir import BOOL, Builder, Module, Node, Region, Value, ops
from anabranch.ir.types import instantiate, loosen

_REDONE = (ops.const, ops.constant, ops.full, ops.iota, ops.undefined, ops.permute, ops.unsqueeze, ops.expand)
_MAY_SHARE = {ops.to_device, ops.sum_to, ops.keep_history, ops.custom_gradient, ops.call, ops.checkpoint}


@dataclass(frozen=True)
class Split:
    """The bools say whether a result requires grad on this path. An adjoint crosses as its parts and then its flag."""

    forward: Module  # Gives the program's results, logs of its draws, a bool for each of `outputs`, and residuals.
    backward: Module  # Takes the residuals and an adjoint for each of `outputs`. Gives one for each of `inputs`.
    inputs: dict[int, int]  # The places of the inputs that get a gradient, each with its depth in lists.
    outputs: dict[int, int]  # Likewise, the results that depend on them.
    results: int
    logs: int
    shared: tuple[int, ...]  # The inputs whose memory a residual may be.


def _with_main(module: Module, name: str) -> Module:
    return Module({**module.functions, "main": module.functions[name]})


def _reverse(
    module: Module, results: int, wanted: Sequence[bool]
) -> tuple[Region, dict[int, int], dict[int, int]] | None:
    """Backward code for "main", with the adjoints as its parameters. None if no result depends on a wanted input.

    "main" gets a further result for each differentiable one: whether it requires grad.
    """
    main, reverser = module.main, Reverser(module)
    scope = whole(main)
    active = reverser.activity(scope, [x for x, want in zip(main.params, wanted, strict=False) if want])
    inputs = {place: x for place, x in enumerate(main.params) if x in active}
    outputs = {place: y for place, y in enumerate(main.results[:results]) if y in active}
    if not outputs:
        return None
    given = [Value(instantiate(type_)) for y in outputs.values() for type_ in adjoints.flat_types(y.type)]

    def seed(sweep: Sweep) -> None:
        rest = iter(given)
        for y in outputs.values():
            adjoint = adjoints.unflatten(rest, y.type)
            assert adjoint is not None
            if y.is_tensor:
                adjoint.tensor.type = y.type
            sweep.add(y, adjoint.assumed() if len(outputs) == 1 else adjoint)

    def harvest(sweep: Sweep) -> list[Any]:
        return sweep.harvest(list(inputs.values()))

    backward = reverser.backward(scope, active, list(inputs.values()), seed, harvest)
    backward.params = given
    with Builder(module):
        Tracker(active, list(inputs.values())).region(main, list(outputs.values()))
    depths = [{place: adjoints.depth(x.type) for place, x in values.items()} for values in (inputs, outputs)]
    return backward, depths[0], depths[1]


def split(module: Module, wanted: Sequence[bool]) -> Split | None:
    """None if no result depends on a `wanted` input."""
    module, results = promote(module), len(module.main.results)
    recorder, logs = replay.recording(module, "main")
    module = _with_main(module, recorder)
    found = _reverse(module, results, wanted)
    if found is None:
        return None
    backward, inputs, outputs = found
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
    types = [*(value.type for value in made[first:]), *seeds]
    shared = _shared_inputs(forward, made[first:])
    module.functions["main"] = backward
    return Split(forward, promote(module, "main", types), inputs, outputs, results, len(logs), shared)


def pullback(module: Module, wanted: Sequence[bool]) -> Module:
    """One differentiable module for the backward pass of `split`, which runs the forward pass again without effects.

    It takes the program's inputs, the logs and the adjoints, and gives what `Split.backward` gives.
    """
    module, results = promote(module), len(module.main.results)
    if replay.calls_python(module, "main"):
        raise CaptureError("create_graph=True cannot pass through a call into Python that has an effect")
    module = _with_main(module, replay.replaying(module, "main"))
    found = _reverse(module, results, wanted)
    assert found is not None
    main, backward = module.main, found[0]
    main.params += backward.params
    main.nodes += backward.nodes
    main.results = backward.results
    return promote(module, "main", [loosen(x.type) if x in backward.params else x.type for x in main.params])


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


def _shared_inputs(module: Module, residuals: Sequence[Value]) -> tuple[int, ...]:
    edges = choices(module.main)
    edges |= {
        y: node.operands for node in module.main.walk() if not node.regions and _may_share(node) for y in node.results
    }
    found, waiting = set(), list(residuals)
    while waiting:
        value = waiting.pop()
        if value not in found and not value.is_scalar:
            found.add(value)
            waiting += edges.get(value, ())
    return tuple(place for place, x in enumerate(module.main.params) if x in found)


def _may_share(node: Node) -> bool:
    if node.op is ops.cast:
        return node.result.dtype is node.operands[0].dtype
    if node.op is ops.list_get or any(result.is_list for result in node.results):
        return True
    return node.op.view or node.op in _MAY_SHARE or (node.op is ops.concat and len(node.operands) == 1)
