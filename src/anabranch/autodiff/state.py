"""The adjoints at one point of the backward pass, and how those of two paths meet."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from anabranch.autodiff import adjoints
from anabranch.autodiff.adjoints import Adjoint
from anabranch.ir import CertainFailure, ListType, Node, Region, Type, Value, current, ops, structure

if TYPE_CHECKING:
    from anabranch.autodiff.activity import Activity

MAX_THIN_ROWS = 64  # A product of more rows is efficient by itself, and not worth the memory of waiting.
_INVARIANT = (ops.const, ops.scalar, ops.size, ops.reshape)


class Products(NamedTuple):
    """Stands for `cat(lefts).T @ cat(rights)`, a part of the adjoint of `weight` that a loop collects the rows of."""

    weight: Value


Key: TypeAlias = Value | Products
State: TypeAlias = dict[Key, Adjoint]


def part_types(key: Key) -> list[Type]:
    if isinstance(key, Products):
        return [ListType(key.weight.type.with_shape((None, dim))) for dim in key.weight.type.shape]
    return adjoints.part_types(key.type)


class Gradients:
    """What a rule sees: which values need a gradient, and where to add one."""

    def __init__(self, active: Activity, inputs: Sequence[Value]) -> None:
        self.active, self.inputs = active, set(inputs)
        self.state: State = {}
        self.invariants: list[set[Value]] = []  # For each open loop, the outer values that it reads.
        self.postponed: list[dict[Value, Value]] = []  # Likewise, its reshaped invariants and their operands.
        self.region_of: dict[Node, Region] = {}
        self.extras: dict[Node, Any] = {}  # What rules have added to the forward pass, which they do only once.

    def wants(self, value: Value) -> bool:
        return value in self.active

    def add(self, value: Value, adjoint: Adjoint | None) -> None:
        if adjoint is not None and self.wants(value):
            with self.unless_unreachable():
                old = self.state.get(value)
                is_carried = bool(self.invariants and old and old.live is not True and old.live.node is None)
                self.state[value] = adjoints.add(old, adjoint, is_seldom_dead=is_carried) or adjoint

    @contextlib.contextmanager
    def unless_unreachable(self) -> Iterator[None]:
        """Sizes that contradict each other mean that a forward pass which took this path has already failed."""
        state = self.state
        try:
            yield
        except CertainFailure:
            self.state = state

    def give(self, value: Value, gradient: Callable[[], Value]) -> None:
        if self.wants(value):
            self.add(value, Adjoint((gradient(),)))

    def change(self, key: Key, zero: Callable[[], Sequence[Value]], change: Callable[..., Sequence[Value]]) -> None:
        """Accumulate in place: `change` takes the parts of the adjoint so far, and gives the new ones."""
        self.state[key] = Adjoint(tuple(change(*adjoints.parts_or(self.state.get(key), zero))))

    def take(self, value: Value) -> Adjoint | None:
        """The complete adjoint of a value, at the node that made it."""
        return self.state.get(value) if value in self.inputs else self.state.pop(value, None)

    def branch(self, condition: Value, then: Callable[[], Any], otherwise: Callable[[], Any]) -> list[Region]:
        """Emit an `if` whose sides change the state, and merge what they leave."""
        before, regions, states = self.state, [Region(), Region()], []
        for region, side, truth in zip(regions, (then, otherwise), (True, False), strict=True):
            known = {key: old.assumed() for key, old in before.items() if old.live is condition}
            self.state = before | known if truth else {key: old for key, old in before.items() if key not in known}
            start = dict(self.state)
            with current().inside(region):
                side()
            states.append((start, self.state))
        (first_start, first), (second_start, second) = states
        sides: tuple[list[Any], list[Any]] = [], []
        merged: list[tuple[Key, Any, bool]] = []
        self.state = {}
        for key in first | second:
            a, b = first.get(key), second.get(key)
            if a is first_start.get(key) and b is second_start.get(key):
                self.state[key] = before[key]
                continue
            flags = [False if adjoint is None else adjoint.live for adjoint in (a, b)]
            live = flags[0] if flags[0] is flags[1] else condition if flags[0] is True and b is None else None
            for results, adjoint, flag in zip(sides, (a, b), flags, strict=True):
                results += [None] * len(part_types(key)) if adjoint is None else adjoint.parts
                results += [flag] if live is None else []
            merged.append((key, live, all(adjoint.is_dense for adjoint in (a, b) if adjoint)))
        values = iter(structure.close_branch(condition, regions, sides))
        for key, live, is_dense in merged:
            parts = tuple(next(values) for _ in part_types(key))
            self.state[key] = Adjoint(parts, next(values) if live is None else live, is_dense)
        return regions

    def when(self, condition: Any, then: Callable[[], Any]) -> None:
        if condition is True:
            then()
        else:
            self.branch(condition, then, lambda: None)

    def is_invariant(self, value: Value) -> bool:
        """Whether it comes from outside the innermost loop, or is a size or another shape of what does."""
        if not self.invariants or value in self.invariants[-1]:
            return bool(self.invariants)
        node = value.node
        return node is not None and node.op in _INVARIANT and all(map(self.is_invariant, node.operands))

    def postpones(self, reshaped: Value) -> bool:
        """Whether the adjoint of a reshaped invariant waits for the loop's end. It makes `x.view(n, -1)[t]` cheap."""
        assert reshaped.node is not None
        base = reshaped.node.operands[0]
        if reshaped in self.inputs or not self.is_invariant(reshaped) or base not in self.invariants[-1]:
            return False
        self.postponed[-1][reshaped] = base
        return True

    def add_product(self, weight: Value, left: Value, right: Value) -> None:
        """Add `left.T @ right`. In a loop, many thin products wait to become one."""
        outside = bool(self.invariants) and weight in self.invariants[-1]
        if not outside and weight.node and weight.node.op is ops.permute and weight not in self.inputs:
            is_swapped = weight.node.attrs["dims"] == (1, 0)
            return self.add_product(weight.node.operands[0], *((right, left) if is_swapped else (left, right)))

        def multiply() -> None:
            self.give(weight, lambda: ops.matmul(ops.permute(left, dims=(1, 0)), right))

        def collect() -> None:
            self.change(
                Products(weight),
                lambda: [ops.list_new(item=weight.type.with_shape((None, dim))) for dim in weight.type.shape],
                lambda lefts, rights: [ops.list_append(lefts, left), ops.list_append(rights, right)],
            )

        thin = outside and left.size(0) <= MAX_THIN_ROWS
        if isinstance(thin, bool):
            (collect if thin else multiply)()
        else:
            self.branch(thin, collect, multiply)

    def after_loop(self, postponed: dict[Value, Value]) -> None:
        """Finish what waited for the end of a loop, unless the enclosing loop can let it wait longer."""
        for key in list(self.state):
            if isinstance(key, Products) and not (self.invariants and key.weight in self.invariants[-1]):
                waiting = self.state.pop(key)
                self.when(waiting.live, functools.partial(self._multiply_out, key.weight, waiting))
        for reshaped, base in postponed.items():
            if reshaped in self.state and not self.postpones(reshaped):
                waiting = self.state.pop(reshaped)
                self.when(waiting.live, functools.partial(self._reshape_back, base, waiting))

    def _multiply_out(self, weight: Value, waiting: Adjoint) -> None:
        self.add_product(weight, *(ops.list_cat(part, axis=0) for part in waiting.parts))

    def _reshape_back(self, base: Value, waiting: Adjoint) -> None:
        self.give(base, lambda: ops.reshape(waiting.tensor, *base.shape))
