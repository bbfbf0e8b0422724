"""The forms of a program for calls under PyTorch's autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable

from anabranch.backends.host import Runner
from anabranch.execution.lowering import Lowered, lower_for_call
from anabranch.ir import Module, ops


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
