"""Puts the steps together: activity, the reverse sweep and the residuals."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from anabranch.autodiff import replay
from anabranch.autodiff.activity import Activity
from anabranch.autodiff.residuals import Residuals
from anabranch.autodiff.sweep import Sweep, flat_types
from anabranch.ir import Builder, Module, Node, Region, Value, as_value
from anabranch.ir.derivatives import is_differentiable
from anabranch.ir.types import instantiate


@dataclass
class Level:
    """One of the nested regions around the backward code, and those of its nodes that have run."""

    region: Region
    nodes: list[Node]
    loop: Node | None = None  # The loop that has this body, if the gradient is to go through its earlier iterations.


Scope = Sequence[Level]  # Outermost first.


def whole(function: Region) -> Scope:
    return [Level(function, list(function.nodes))]


class Reverser:
    """Adds backward code to a module that it may alter. The module needs `variables.promote` afterwards."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.checkpoints: dict[tuple[str, tuple[bool, ...]], str] = {}

    def activity(self, scope: Scope, inputs: Sequence[Value]) -> Activity:
        nodes = [node for level in scope for node in ([level.loop] if level.loop else level.nodes)]
        return Activity(self.module, nodes, inputs)

    def backward(
        self,
        scope: Scope,
        active: Activity,
        inputs: Sequence[Value],
        seed: Callable[[Sweep], None],
        harvest: Callable[[Sweep], Sequence[Any]],
    ) -> Region:
        """The code to follow `scope`: `seed` gives the outputs their adjoints, and `harvest` makes the results."""
        sweep = Sweep(active, inputs, self.checkpointed)
        with Builder(self.module) as builder:
            with builder.inside(Region()) as backward:
                seed(sweep)
                for depth, level in reversed(list(enumerate(scope))):
                    sweep.region(level.region, level.nodes)
                    if level.loop:
                        sweep.earlier_iterations(level.loop, scope[depth - 1].region)
                backward.results = [as_value(result) for result in harvest(sweep)]
            ran = {node for level in scope for node in level.nodes}
            Residuals(sweep, [level.region for level in scope], ran, backward).run()
        return backward

    def checkpointed(self, name: str, wanted: tuple[bool, ...]) -> str:
        """A function that runs `name` again, and pulls adjoints back through it.

        It takes the arguments and the logs of the first run, then flat adjoints for the differentiable results and for
        the `wanted` arguments, and gives the latter with the gradients added.
        """
        if (name, wanted) not in self.checkpoints:
            self.checkpoints[name, wanted] = again = replay.replaying(self.module, name)
            function = self.module.functions[again]
            inputs = [param for param, want in zip(function.params, wanted, strict=False) if want]
            outputs = [result for result in function.results if is_differentiable(result.type)]
            given = [Value(instantiate(type_)) for type_ in flat_types([*outputs, *inputs])]
            scope = whole(function)
            backward = self.backward(
                scope,
                self.activity(scope, inputs),
                inputs,
                lambda sweep: sweep.seed(outputs, inputs, given),
                lambda sweep: sweep.harvest(inputs),
            )
            function.params += given
            function.nodes += backward.nodes
            function.results = backward.results
        return self.checkpoints[name, wanted]
