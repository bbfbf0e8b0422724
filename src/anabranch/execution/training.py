"""Calls under PyTorch's autograd, and the forms of a program that they need."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from anabranch.backends.host import Commit, Redirected, Runner
from anabranch.execution.lowering import Lowered, lower_for_call
from anabranch.execution.results import Origins
from anabranch.ir import Module, ops
from anabranch.ir.interface.nested import leaves


class Training:
    """An optimised module serves the usual call. But it has merged equal tensors, which autograd tells apart."""

    def __init__(self, source: Module, lowered: Lowered) -> None:
        self.source, self._plain = source, lowered

    @functools.cached_property
    def lowered(self) -> Lowered:
        return lower_for_call(self.source, differentiable=True) if self._plain.written else self._plain

    @functools.cached_property
    def read_and_written(self) -> list[int]:
        """The inputs that a runner needs copies of."""
        main = self.lowered.module.main
        read = {x for node in main.nodes if node.op is not ops.size for x in node.inputs()}.union(main.results)
        return [place for place in self.lowered.written if main.params[place] in read]

    @functools.cached_property
    def _distinct(self) -> Module:
        return lower_for_call(self.source, differentiable=True, distinct=True).module

    @functools.cached_property
    def makes_leaves(self) -> bool:
        """Whether a result may require grad though no input does."""
        if not self._plain.sees_history:
            return False
        from anabranch.autodiff import Flow

        return Flow(self._distinct, ()).makes_leaves

    def runner(self, wanted: tuple[bool, ...], compile: Callable[[Module], Runner]) -> Runner:
        from anabranch.autodiff import Flow, overwritten
        from anabranch.backends.torch.autograd import differentiable

        is_plain = not any(node.op in (ops.write, ops.batch_call) for node in self.source.walk())
        if is_plain and not self._plain.sees_history and not Flow(self._plain.module, wanted).has_several_results:
            return differentiable(self._plain.module, wanted, compile, orders=self._plain.orders)
        found = overwritten(self._distinct, wanted)
        return differentiable(self._distinct, wanted, compile, overwritten=found, orders=self._plain.orders)

    def call(
        self,
        runner: Any,
        origins: Origins,
        inputs: Sequence[Any],
        given: Sequence[Any],
        early: Commit | None,
        is_variant: bool,
    ) -> list[Any]:
        """`given` has stand-ins for the undefined `inputs`. Results get their memory first, and then their history."""
        lowered, (tensors, arguments, histories) = self.lowered, _torch_modules()
        call = arguments.Arguments(given)
        for place in lowered.certain:
            arguments.check_writable(inputs[place], place in lowered.tracked)
        if lowered.written or is_variant:
            call.prepare(lowered.written, lowered.tracked, self.read_and_written)
        commit = Redirected(early or len, call.targets) if lowered.written else early  # type: ignore[arg-type]
        computed, record = runner.start(call.inputs, commit)
        results = list(computed)
        aliases = origins.take(results, inputs) if origins.traced else []
        results[len(results) - len(lowered.finals) :] = map(call.final, lowered.finals)
        origins.restore(tensors, results, aliases, lambda: record(results, call))
        if aliases or call.written:
            histories.renew([*leaves(results), *call.entangled])
        return results[: lowered.results]


@functools.cache
def _torch_modules() -> tuple[Any, ...]:
    """They import PyTorch, which a program that runs on arrays must not need."""
    from anabranch.backends.torch import arguments, histories, tensors

    return tensors, arguments, histories
