"""Runs the passes that stand between capture and any back end."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from anabranch import passes
from anabranch.errors import InputError
from anabranch.ir import Module, Region, Value, ops, structure
from anabranch.ir.limits import raised_limits
from anabranch.ir.rewrite import Rewriter
from anabranch.passes.functions import separate_entries
from anabranch.passes.memory.loans import with_loans
from anabranch.passes.memory.origins import Traced, trace_origins, trace_strides
from anabranch.passes.memory.overwrites import Overwriter
from anabranch.passes.memory.purify import Purified
from anabranch.passes.memory.snapshots import thin_snapshots
from anabranch.passes.memory.strides.result_orders import Orders


@dataclass(frozen=True)
class Lowered:
    """A pure, optimised module that still has its gradient marks, and what a caller must do around it.

    Its results are the original ones, any origins of those, and last the final contents of the inputs in `finals`.
    """

    module: Module
    results: int  # How many the original module has.
    written: tuple[int, ...]
    finals: tuple[int, ...]
    tracked: tuple[int, ...]  # The written inputs whose gradient history may change.
    certain: tuple[int, ...]  # The written inputs that every run writes, unless it fails first.
    row_major: tuple[int, ...]  # The inputs whose strides decide between a view and a copy.
    ordered: tuple[int, ...]  # The inputs whose order of strides decides that of a result.
    ones_matter: bool  # Whether an input's size of 1 may decide such an order.
    needed: tuple[int, ...]  # The inputs that are read even when undefined, and then need a stand-in.
    origins: tuple[tuple[int, int], ...]  # (result, where its origin begins): see `passes.memory.origins`.
    orders: Orders  # The results that are best made with their axes in another order.
    sees_history: bool  # Whether the program makes leaves, or depends on which tensors require grad.


class _Merger(Rewriter):
    """Checks that pairs of inputs are equal, and then takes one for both."""

    def __init__(self, source: Module, pairs: Sequence[tuple[int, int]]) -> None:
        super().__init__(source)
        self.pairs = pairs

    def region(self, region: Region, arguments: Sequence[Value] = ()) -> list[Value]:
        for pair in self.pairs if region is self.source.main else ():
            a, b = (arguments[place] for place in sorted(pair))
            names = " and ".join(region.params[place].name or f"input{place}" for place in sorted(pair))
            message = f"the arguments {names} must be equal, as they were one tensor at capture"
            for first, second in zip(a.shape, b.shape, strict=True):
                structure.require(ops.apply("eq", first, second), InputError, message)
            same = a.eq(b) | (~a.eq(a) & ~b.eq(b))
            same = ops.reduce(same, fn="all", axes=tuple(range(same.rank))) if same.rank else same
            structure.require(ops.item(same), InputError, message)
            arguments = [a if x is b else x for x in arguments]
        return super().region(region, arguments)


@raised_limits()
def lower(module: Module, identical: Sequence[tuple[int, int]] = ()) -> Lowered:
    """For export: no input changes, and the final contents of those that the program writes are further results.

    The pairs of `identical` inputs were one tensor at capture. An export has only their elements to go by.
    """
    module = _Merger(separate_entries(module), identical).run() if identical else module
    return _finish(module, Traced(module, {}, set(), set(), False, {}), passes.purify(trace_strides(module)))


@raised_limits()
def lower_for_call(module: Module, differentiable: bool = False, distinct: bool = False) -> Lowered:
    """The module writes its inputs in place, and says how its results lie in memory.

    A `differentiable` one is to be given copies of those inputs, and gives the final contents of the tracked ones.
    A `distinct` one is not optimised, and has a value of its own for each tensor of the program.
    """
    traced = trace_origins(with_loans(module))
    pure = passes.purify(traced.module, functools.partial(Overwriter, differentiable=differentiable, distinct=distinct))
    return _finish(module, traced, pure, distinct)


def _asks_for_history(module: Module) -> bool:
    """Whether it uses the answer of a `requires_grad` node."""
    answers = {node.result for node in module.walk() if node.op is ops.requires_grad}
    regions = (*module.functions.values(), *(region for node in module.walk() for region in node.regions))
    reads = itertools.chain((node.operands for node in module.walk()), (region.results for region in regions))
    return not all(map(answers.isdisjoint, reads))


def _finish(source: Module, traced: Traced, pure: Purified, distinct: bool = False) -> Lowered:
    module, used = pure.module, {node.op for node in pure.module.walk()}
    if ops.batch_call in used:
        from anabranch.batching import expand_batches

        module = expand_batches(module, trains=distinct)
        used |= {node.op for node in module.walk()}
    if ops.gradient in used:
        from anabranch.autodiff import expand_gradients

        module = expand_gradients(module)
    asks = ops.requires_grad in used and _asks_for_history(module)
    has_leaves = ops.watch in used and any(node.op is ops.watch and node.attrs for node in module.walk())
    if has_leaves and (distinct or asks):
        from anabranch.autodiff import answer_requires_grad, follow_leaves

        for function in module.functions.values():
            follow_leaves(function)
        module = module if distinct else answer_requires_grad(module)
    module = module if distinct else passes.optimise(module)
    if ops.snapshot in used and not distinct:
        thin_snapshots(module)
    measured = {node.operands[0] for node in module.main.nodes if node.op is ops.list_len} if traced.starts else set()
    needed = {*pure.needed, *(place for place, param in enumerate(module.main.params) if param in measured)}
    return Lowered(
        module,
        results=len(source.main.results),
        written=pure.written,
        finals=pure.finals,
        tracked=pure.tracked,
        certain=pure.certain,
        row_major=tuple(sorted(traced.row_major.union(pure.row_major))),
        ordered=tuple(sorted(traced.ordered)),
        ones_matter=traced.ones_matter,
        needed=tuple(sorted(needed)),
        origins=tuple(traced.starts.items()),
        orders=traced.orders,
        sees_history=asks or has_leaves,
    )
