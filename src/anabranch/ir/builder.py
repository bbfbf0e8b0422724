"""Where new nodes go. Operations, and the operators of `Value`, emit into the current builder."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from anabranch.ir.graph import Location, Module, Node, Region, Value
from anabranch.ir.types import Type, instantiate

if TYPE_CHECKING:
    from anabranch.ir.op import Op

_current: ContextVar[Builder] = ContextVar("builder")


def current() -> Builder:
    return _current.get()


class Builder:
    """`with Builder(module) as builder, builder.inside(region): ...`"""

    def __init__(self, module: Module | None = None) -> None:
        self.module = module or Module()
        self.location: Location | None = None
        # Open regions, outermost first, each with the numbers and sizes that it has already computed.
        self.scopes: list[tuple[Region, dict[Hashable, Value]]] = []
        self.untracked: set[Value] = set()  # Tensors that are certain to have no gradient history at this point.
        self.stand_ins: dict[Value, Value] = {}  # The aliases that operations read under `no_grad`, with their tensors.
        self.under_autocast: set[Node] = set()  # Conversions that autocast made, and opaque calls that may make some.

    def __enter__(self) -> Builder:
        self._token = _current.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _current.reset(self._token)

    @property
    def region(self) -> Region:
        return self.scopes[-1][0]

    @contextmanager
    def inside(self, region: Region, *, closed: bool = False) -> Iterator[Region]:
        """Append to `region`. A closed region, a function, reuses nothing of the regions that are open now."""
        outer = self.scopes
        self.scopes = [*([] if closed else outer), (region, {})]
        try:
            yield region
        finally:
            self.scopes = outer

    def append(
        self,
        op: Op,
        operands: Sequence[Value],
        attrs: dict[str, Any],
        types: Sequence[Type],
        regions: Sequence[Region] = (),
        fallible: bool = False,
    ) -> Node:
        """Add a node whose result types are already worked out."""
        node = Node(op, list(operands), attrs, self.location, list(regions), [], fallible)
        node.results = [Value(instantiate(type_), node) for type_ in types]
        self.region.nodes.append(node)
        return node

    def truncate(self, length: int) -> list[Node]:
        """Take back the nodes after the first `length` of the current region."""
        region, known = self.scopes[-1]
        removed = region.nodes[length:]
        del region.nodes[length:]
        gone = set(removed)
        while known and next(reversed(known.values())).node in gone:
            known.popitem()
        return removed

    def recall(self, key: Hashable) -> Value | None:
        for _, known in reversed(self.scopes):
            if key in known:
                return known[key]
        return None

    def remember(self, key: Hashable, value: Value) -> Value:
        """Note a value of the newest node, to be used again in its scope."""
        self.scopes[-1][1][key] = value
        return value

    def decide(self, value: Value) -> bool:
        """Answer `bool(value)`. Only capture can: it takes both ways, under a run-time branch."""
        raise TypeError(f"the truth of {value} is known only at run time")

    def pin(self, value: Value) -> Any:
        """The Python number behind `value`. Only capture can answer: it takes the example's, and guards it."""
        raise TypeError(f"{value} is known only at run time")
