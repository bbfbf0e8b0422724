"""The reverse sweep: emits the backward code of some nodes, from the last to the first.

The code that it emits reads forward values directly, also those inside branches, loops and functions, where they are
out of scope. Each backward region is noted as the `Mirror` of a forward one, and `residuals` then repairs those reads.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from anabranch.autodiff import adjoints, replay
from anabranch.autodiff.activity import Activity
from anabranch.autodiff.adjoints import Adjoint
from anabranch.autodiff.rules import RULES
from anabranch.autodiff.rules.table import has_rule
from anabranch.autodiff.state import Gradients, Key, Products, State, part_types
from anabranch.autodiff.variables import Variable, assign, inserting
from anabranch.errors import CaptureError
from anabranch.ir import BOOL, INT, Node, Region, Type, Value, as_value, current, ops, structure
from anabranch.ir.derivatives import is_differentiable
from anabranch.ir.types import common, instantiate

_STRUCTURES = (ops.if_, ops.loop, ops.call, ops.checkpoint)
Keys = dict[Key, None]  # An ordered set.


@dataclass(eq=False)
class Mirror:
    """A backward region undoes one run of `forward`: a side of the `branch`, or else the run numbered `frame`."""

    forward: Region
    branch: Node | None = None
    frame: Value | None = None


def _new_int(node: Node | None = None) -> Value:
    return Value(instantiate(INT), node)


class Sweep(Gradients):
    """`checkpointed(name, wanted)` names a function that runs a callee again and pulls adjoints back through it."""

    def __init__(
        self, active: Activity, inputs: Sequence[Value], checkpointed: Callable[[str, tuple[bool, ...]], str]
    ) -> None:
        super().__init__(active, inputs)
        self.checkpointed = checkpointed
        self.mirrors: dict[Region, Mirror] = {}
        self.counters: dict[Region, Variable] = {}  # The number of the latest finished run of a body or function.
        self.backward_functions: dict[str, str] = {}
        self.uncertain: dict[Node, Keys] = {}  # The adjoints whose flags a reversed loop carries.

    def region(self, region: Region, nodes: Sequence[Node] | None = None) -> None:
        waiting, builder = list(region.nodes if nodes is None else nodes), current()
        self.region_of.update(dict.fromkeys(waiting, region))
        outer = builder.location
        while waiting:
            condition = self.condition(waiting[-1])
            if condition is False:
                waiting.pop()
            elif condition is True:
                self.node(waiting.pop())
            else:
                self.guard(waiting, condition)
        builder.location = outer

    def flags(self, node: Node, state: dict[Key, Adjoint]) -> list[Any]:
        return list(dict.fromkeys(state[result].live for result in node.results if result in state))

    def condition(self, node: Node) -> Any:
        """When the backward code of `node` is to run."""
        flags = self.flags(node, self.state)
        # A gradient's input may be made inside an `if`. Other nodes that read nothing active just made such an input.
        if not flags or (node.op is not ops.if_ and not any(map(self.wants, node.inputs()))):
            return False
        if node.op is ops.reshape and self.postpones(node.result):
            return False
        if any(flag is True for flag in flags) or (len(flags) > 1 and node.op in _STRUCTURES):
            return True
        return functools.reduce(operator.or_, flags)

    def guard(self, waiting: list[Node], condition: Value) -> None:
        """One node that runs under a condition, and as many after it as have nothing to do without that."""
        outside, first = self.state, waiting.pop()

        def then() -> None:
            self.node(first)
            while waiting and all(flag is condition for flag in self.flags(waiting[-1], outside)):
                flags = self.flags(waiting[-1], self.state)
                if flags and not any(flag is True for flag in flags):
                    return  # It needs a guard of its own. Guards follow each other, so that nesting stays shallow.
                node = waiting.pop()
                if self.condition(node):
                    self.node(node)

        self.branch(condition, then, lambda: list(map(self.take, first.results)))

    def node(self, node: Node) -> None:
        current().location = node.location
        given = [self.take(result) for result in node.results]
        if node.op in _STRUCTURES:
            getattr(self, f"_{node.op.name}")(node, given)
        elif has_rule(self, node):
            with self.unless_unreachable():
                RULES[node.op](self, node, *given)
        elif node.op.decomposition is not None:
            with current().inside(Region()) as parts:
                result = node.op.decomposition(*node.operands, **node.attrs)
            current().region.nodes += parts.nodes
            self.active.visit(parts.nodes)
            self.add(result, given[0])
            self.region(parts)
        elif node.op is ops.gradient:
            raise CaptureError(
                f"{node.location}: cannot take a gradient through its own result, of an earlier iteration or call"
            )
        else:
            raise CaptureError(f"{node.location}: {node.op.name} has no derivative")

    def _if(self, node: Node, given: list[Adjoint | None]) -> None:
        def side(region: Region) -> None:
            for result, adjoint in zip(region.results, given, strict=True):
                self.add(result, adjoint)
            self.region(region)

        sides = (functools.partial(side, region) for region in node.regions)
        for backward, forward in zip(self.branch(node.operands[0], *sides), node.regions, strict=True):
            self.mirrors[backward] = Mirror(forward, branch=node)

    def number_runs(self, region: Region) -> None:
        """Make the number of each run of a body or function its last result."""
        self.counters[region] = counter = Variable(instantiate(INT))
        with inserting(region):
            assign(counter, ops.scalar, counter, 1, fn="add")
        region.results.append(counter)

    def earlier_iterations(self, loop: Node, around: Region) -> None:
        """Go on from the start of the iteration that is running, back to the start of the loop."""
        (body,) = loop.regions
        self.region_of[loop], inputs = around, self.inputs
        given = [self.take(param) for param in body.params]
        # An input that is made in the body is this iteration's only.
        self.inputs = inputs.difference(body.params, *(node.results for node in body.walk()))
        found = {x: self.state.pop(x) for x in list(self.state) if x in inputs and x not in self.inputs}
        self._loop(loop, given, running=True)
        self.state, self.inputs = self.state | found, inputs

    def _loop(self, node: Node, given: list[Adjoint | None], running: bool = False) -> None:
        """Each iteration carries the number of the one before, so the backward loop follows a chain."""
        (body,) = node.regions
        if body not in self.counters:
            self.number_runs(body)
            region = self.region_of[node]
            with inserting(region, region.nodes.index(node)):
                node.operands.append(as_value(-1))
            body.params.append(_new_int())
            node.results.append(_new_int(node))
        start = self.state | {param: g for param, g in zip(body.params, given, strict=False) if g is not None}
        uncertain = self.uncertain.setdefault(node, {})
        carried: Keys = dict.fromkeys([*(param for param in body.params if param in start), *uncertain])
        dense = {key for key in carried if key in start and start[key].is_dense}
        self.invariants.append(set(body.free_values()))
        self.postponed.append({})
        while True:
            uncertain |= {key: None for key in carried if key not in start or start[key].live is not True}
            backward, entry = self.reversed_body(body, start, carried, uncertain, dense)
            changed = {key: None for key in entry | self.state if self.state.get(key) is not entry.get(key)}
            doubted = {key: None for key in changed if key not in self.state or self.state[key].live is not True}
            sparse = {key for key in dense if key in self.state and not self.state[key].is_dense}
            if changed.keys() <= carried.keys() and doubted.keys() <= uncertain.keys() and not sparse:
                break
            dense -= sparse
            carried |= changed
            uncertain |= doubted
        self.invariants.pop()
        postponed = self.postponed.pop()

        def flat(state: dict[Key, Adjoint]) -> list[Value]:
            rows = (
                adjoints.flatten(state.get(key), part_types(key))[: None if key in uncertain else -1] for key in carried
            )
            return [as_value(value) for row in rows for value in row]

        with current().inside(backward):
            goes_on = body.params[-1] >= 0
            if running:  # Most such gradients end one iteration back, and a loop that takes one each time stays linear.
                flags = (self.state[param].live for param in body.params if param in self.state)
                goes_on = goes_on & functools.reduce(operator.or_, flags, False)
            backward.results = [as_value(goes_on), body.params[-1], *flat(self.state)]
        last = body.params[-1] if running else node.results[-1]
        outside = dict(zip(body.params, node.operands[1:], strict=True))
        types = [type_ for key in carried for type_ in part_types(outside.get(key, key)) + [BOOL] * (key in uncertain)]  # type: ignore[arg-type]
        made = current().append(ops.loop, [as_value(last >= 0), last, *flat(start)], {}, [INT, *types], [backward])
        self.state = start | self.unflatten(made.results[1:], carried, uncertain, dense)
        finals = [self.take(param) for param in body.params]
        for initial, adjoint in zip(node.operands[1:], finals, strict=True):
            self.add(initial, adjoint)
        self.after_loop(postponed)

    def unflatten(self, values: list[Value], keys: Keys, uncertain: Keys, dense: set[Key]) -> State:
        rest, state = iter(values), {}
        for key in keys:
            parts = tuple([next(rest) for _ in part_types(key)])
            state[key] = Adjoint(parts, next(rest) if key in uncertain else True, key in dense)
        return state

    def reversed_body(
        self, body: Region, start: State, carried: Keys, uncertain: Keys, dense: set[Key]
    ) -> tuple[Region, State]:
        """One try at the backward body, and the adjoints at its start. Those at its end are left as the state."""
        following: dict[Key, Value] = dict(zip(body.params, body.results[1:], strict=True))
        types: list[Type] = [INT]
        for key in carried:
            if key in following and not isinstance(key, Products):
                types += adjoints.part_types(common(key.type, following[key].type))
            else:
                types += part_types(key)
            types += [BOOL] * (key in uncertain)
        backward = Region([Value(instantiate(type_)) for type_ in types])
        self.mirrors[backward] = Mirror(body, frame=backward.params[0])
        entry = start | self.unflatten(backward.params[1:], carried, uncertain, dense)
        self.state = {key: adjoint for key, adjoint in entry.items() if key not in following}
        with current().inside(backward):
            for param, result in following.items():
                self.add(result, entry.get(param))
            self.region(body)
        return backward, entry

    def pull_through(
        self, callee: str, leading: Sequence[Value], operands: Sequence[Value], seeds: Sequence[Any]
    ) -> None:
        """Call a backward function. It adds to the operands' adjoints in place."""
        arguments, types = [*leading, *seeds], []
        certain = {x for x in operands if x in self.state and self.state[x].live is True}
        for operand in operands:
            arguments += adjoints.flatten(self.state.pop(operand, None), adjoints.part_types(operand.type))
            types += adjoints.flat_types(operand.type)
        found = iter(ops.call(*arguments, callee=callee, results=tuple(types)))
        for operand in operands:
            adjoint = adjoints.unflatten(found, operand.type)
            self.add(operand, adjoint.assumed() if adjoint and operand in certain else adjoint)
            certain.discard(operand)

    def seeds(self, results: Sequence[Value], given: Sequence[Adjoint | None], wanted: Sequence[bool]) -> list[Any]:
        rows = zip(results, given, wanted, strict=False)
        return [value for y, g, has in rows if has for value in adjoints.flatten(g, adjoints.part_types(y.type))]

    def _call(self, node: Node, given: list[Adjoint | None]) -> None:
        function = self.active.callee(node)
        name = self.active.copies[node.attrs["callee"]]
        if node not in self.extras:
            self.extras[node] = True
            node.attrs = {"callee": name, "results": (*node.attrs["results"], INT)}
            node.results.append(_new_int(node))
        if name not in self.backward_functions:
            self.backward_function(name, function)
        operands = [x for x, param in zip(node.operands, function.params, strict=True) if self.wants(param)]
        seeds = self.seeds(node.results, given, list(map(self.wants, function.results)))
        self.pull_through(self.backward_functions[name], node.results[-1:], operands, seeds)

    def backward_function(self, name: str, function: Region) -> None:
        """It takes the number of a run, then the adjoints of the active results and of the active parameters."""
        outputs, inputs = ([x for x in values if self.wants(x)] for values in (function.results, function.params))
        self.number_runs(function)
        self.backward_functions[name] = backward = current().module.unused_name(f"{name}_backward")
        outer = self.state, self.invariants
        self.state, self.invariants = {}, []

        def body(frame: Value, *params: Value) -> list[Any]:
            self.mirrors[current().region] = Mirror(function, frame=frame)
            self.seed(outputs, inputs, params)
            self.region(function)
            return self.harvest(inputs)

        structure.function(backward, [INT, *flat_types([*outputs, *inputs])], body)
        self.state, self.invariants = outer

    def seed(self, outputs: Sequence[Value], inputs: Sequence[Value], values: Sequence[Value]) -> None:
        """Start from flat adjoints: those of the outputs, and then what the inputs have so far."""
        rest = iter(values)
        given = [(x, adjoints.unflatten(rest, x.type)) for x in (*outputs, *inputs)]
        for x, adjoint in reversed(given):
            self.add(x, adjoint)

    def harvest(self, inputs: Sequence[Value]) -> list[Any]:
        return [value for x in inputs for value in adjoints.flatten(self.state.get(x), adjoints.part_types(x.type))]

    def _checkpoint(self, node: Node, given: list[Adjoint | None]) -> None:
        module = current().module
        if node not in self.extras:
            name = node.attrs["callee"]
            if replay.calls_python(module, name):
                node.op = ops.call
                return self._call(node, given)
            self.extras[node] = name, len(node.results)
            recorder, logs = replay.recording(module, name)
            node.attrs = {"callee": recorder, "results": (*node.attrs["results"], *logs)}
            node.results += [Value(type_, node) for type_ in logs]
        name, count = self.extras[node]
        wanted = tuple(map(self.wants, node.operands))
        seeds = self.seeds(node.results, given, [is_differentiable(y.type) for y in node.results[:count]])
        operands = [x for x in node.operands if self.wants(x)]
        self.pull_through(self.checkpointed(name, wanted), [*node.operands, *node.results[count:]], operands, seeds)


def flat_types(values: Sequence[Value]) -> list[Type]:
    return [type_ for value in values for type_ in adjoints.flat_types(value.type)]
