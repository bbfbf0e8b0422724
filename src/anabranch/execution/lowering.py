"""Runs the passes that stand between capture and any back end."""

from __future__ import annotations

from dataclasses import dataclass

from anabranch import passes
from anabranch.ir import Module, ops
from anabranch.ir.room import room
from anabranch.passes.memory.origins import Traced, trace_origins


@dataclass(frozen=True)
class Lowered:
    """A pure, optimised module that still has its gradient marks, and what a caller must do around it.

    Its results are the original ones, any origins of those, and last the final contents of the `written` inputs.
    """

    module: Module
    written: tuple[int, ...] = ()
    tracked: tuple[int, ...] = ()  # The written inputs whose gradient history may change.
    certain: tuple[int, ...] = ()  # The written inputs that every run writes, unless it fails first.
    row_major: tuple[int, ...] = ()  # The inputs whose strides decide between a view and a copy.
    needed: tuple[int, ...] = ()  # The inputs that are read even when undefined, and then need a stand-in.
    origins: tuple[tuple[int, int], ...] = ()  # (result, where its origin begins): see `passes.memory.origins`.

    @property
    def results(self) -> int:
        """How many results the original module has."""
        return self.origins[0][1] if self.origins else len(self.module.main.results) - len(self.written)


@room()
def lower(module: Module, *, origins: bool = False) -> Lowered:
    """With `origins`, the module also says which of its results are views of inputs or of each other."""
    module, traced, row_major = trace_origins(module) if origins else Traced(module, {}, set())
    pure = passes.purify(module)
    module, used = pure.module, {node.op for node in pure.module.walk()}
    if ops.batch_call in used:
        from anabranch.batching import expand_batches

        module = expand_batches(module)
    if ops.gradient in used:
        from anabranch.autodiff import expand_gradients

        module = expand_gradients(module)
    module = passes.optimise(module)
    measured = {node.operands[0] for node in module.main.nodes if node.op is ops.list_len} if traced else set()
    needed = {*pure.needed, *(place for place, param in enumerate(module.main.params) if param in measured)}
    return Lowered(
        module,
        written=pure.written,
        tracked=pure.tracked,
        certain=pure.certain,
        row_major=tuple(sorted(row_major.union(pure.row_major))),
        needed=tuple(sorted(needed)),
        origins=tuple(traced.items()),
    )
