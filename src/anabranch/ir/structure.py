"""Builds the nodes that own regions, and works out the types of the values that pass through them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from anabranch.ir import ops, sizes
from anabranch.ir.builder import current
from anabranch.ir.graph import Node, Region, Value
from anabranch.ir.interface.patterns import error_pattern
from anabranch.ir.op import as_value
from anabranch.ir.types import ListType, ScalarType, TensorType, Type, dims, floor, instantiate, join, with_dims


def is_undefined(value: Any) -> bool:
    return value is None or (isinstance(value, Value) and value.node is not None and value.node.op is ops.undefined)


def require(condition: Any, kind: type[BaseException], *message: Any) -> None:
    """Raise `kind` at run time unless the bool holds. The message joins strings and values."""
    if ops.known(condition) is not True:
        error, operands = error_pattern(kind, message)
        ops.check(condition, *operands, error=error)


def close_branch(condition: Any, regions: Sequence[Region], sides: Sequence[Sequence[Any]]) -> list[Value]:
    """Make the `if` of two built regions. None among one side's results is undefined, with the other's type."""
    builder = current()
    for region, side in zip(regions, sides, strict=True):
        with builder.inside(region):
            region.results = [None if result is None else as_value(result) for result in side]  # type: ignore[misc]
    for place in range(len(regions[0].results)):
        for region, other in (regions, regions[::-1]):
            if is_undefined(region.results[place]) and other.results[place] is not None:
                with builder.inside(region):
                    region.results[place] = ops.undefined(type=other.results[place].type)
    types = join(*([result.type for result in region.results] for region in regions))
    return list(builder.append(ops.if_, [as_value(condition)], {}, types, regions).results)


def branch(condition: Any, then: Callable[[], Sequence[Any]], otherwise: Callable[[], Sequence[Any]]) -> list[Any]:
    """An `if`, or just one side where the condition is known."""
    condition = ops.known(condition)
    if isinstance(condition, bool):
        return list(then() if condition else otherwise())
    regions, sides = [Region(), Region()], []
    for region, build in zip(regions, (then, otherwise), strict=True):
        with current().inside(region):
            sides.append(build())
    return close_branch(condition, regions, sides)


class Varying:
    """Which sizes of a loop's carried values change, and which change together. It only grows, so loops settle."""

    def __init__(self) -> None:
        # (carried value, size) -> (group, lower bound)
        self.groups: dict[tuple[int, int], tuple[Hashable, int | None]] = {}

    @classmethod
    def of(cls, node: Node) -> Varying:
        """What an existing loop knows, as a start for building it again."""
        varying = cls()
        for place, (param, initial) in enumerate(zip(node.regions[0].params, node.operands[1:], strict=True)):
            for axis, (inner, outer) in enumerate(zip(dims(param.type), dims(initial.type), strict=True)):
                if inner != outer:
                    varying.groups[place, axis] = inner, None if inner is None else floor(inner)
        return varying

    def types(self, initial: Sequence[Type]) -> list[Type]:
        """Types for the region's parameters, or for the loop's results, with new symbols each time."""
        symbols: dict[Hashable, Any] = {}

        def widened(type_: Type, dim: Any, group: Hashable, low: int | None) -> Any:
            if isinstance(type_, ListType):
                return None
            low = _lowest(low, floor(dim))
            low = (low or 0) if isinstance(type_, TensorType) else low
            hint = sizes.hint(dim) if isinstance(type_, TensorType) and dim is not None and _may_stay(group) else None
            # An int that may be negative shares no symbol with a size, whose bound it could never meet.
            return symbols.setdefault((group, dim, low), sizes.symbol(low, hint))

        found = []
        for place, type_ in enumerate(initial):
            new = [
                widened(type_, dim, *self.groups[place, axis]) if (place, axis) in self.groups else dim
                for axis, dim in enumerate(dims(type_))
            ]
            found.append(with_dims(type_, new))
        return found

    def settle(self, params: Sequence[Type], following: Sequence[Type]) -> bool:
        """Widen for what one pass of the body gave. True if the parameters' types already held it."""
        settled = True
        partners: dict[Hashable, Hashable] = {}
        for place, (param, after) in enumerate(zip(params, following, strict=True)):
            for axis, (old, new) in enumerate(zip(dims(param), dims(after), strict=True)):
                was_varying = (place, axis) in self.groups
                if old is None or (old == new and not was_varying):
                    continue
                low = None if new is None else floor(old, new)
                low = (low or 0) if isinstance(param, TensorType) else low
                settled &= was_varying and partners.setdefault(old, new) == new and low == floor(old)
                self.groups[place, axis] = (old, new), low
        return settled


def _may_stay(group: Any) -> bool:
    """Whether a carried size is likely to stay near its first value, as one that only a broadcast could change."""
    if isinstance(group, tuple):  # The size at the top of an iteration, and at its end.
        return group[1] is not None and sizes.lower(group[1] - group[0]) < 0
    return group is not None and sizes.hint(group) is not None


def _lowest(a: int | None, b: int | None) -> int | None:
    return None if a is None or b is None else min(a, b)


def close_loop(condition: Any, initial: Sequence[Value], body: Region, varying: Varying) -> list[Value]:
    """Make the `loop` of a built region, whose parameters `varying` has settled."""
    types = varying.types([value.type for value in initial])
    return list(current().append(ops.loop, [as_value(condition), *initial], {}, types, [body]).results)


def repeat(
    condition: Any, initial: Sequence[Any], body: Callable[..., Sequence[Any]], varying: Varying | None = None
) -> list[Value]:
    """A `loop`. `body(*carried)` gives the next condition and the next values; it runs until the types settle."""
    values, varying = [as_value(value) for value in initial], varying or Varying()
    while ops.known(condition) is not False:
        region = Region([Value(type_) for type_ in varying.types([value.type for value in values])])
        with current().inside(region):
            region.results = [as_value(result) for result in body(*region.params)]
        following = [
            param.type if is_undefined(result) else result.type
            for param, result in zip(region.params, region.results[1:], strict=True)
        ]
        if varying.settle([param.type for param in region.params], following):
            return close_loop(condition, values, region, varying)
    return values


def count_up(count: Any, initial: Sequence[Any], body: Callable[..., Sequence[Any]]) -> list[Value]:
    """A loop over `range(count)`: `body(i, *carried)` gives the next values."""
    varying = Varying()
    varying.groups[0, 0] = "counter", 0
    return repeat(count > 0, [0, *initial], lambda i, *rest: [i + 1 < count, i + 1, *body(i, *rest)], varying)[1:]


def attempt(region: Region) -> Value:
    """The `probe` of a built region."""
    return current().append(ops.probe, [], {}, [ScalarType(int, sizes.symbol())], [region]).result


def function(name: str, params: Sequence[Type], body: Callable[..., Sequence[Any]]) -> Region:
    """Add a function to the current module. The parameters' types may be loose."""
    builder = current()
    builder.module.functions[name] = region = Region([Value(instantiate(type_)) for type_ in params])
    with builder.inside(region, closed=True):
        region.results = [as_value(result) for result in body(*region.params)]
    return region
