"""Which runs of operations have saved which memory for their gradients, as the tape is replayed.

Each run of an allocation is a storage of its own, so that a write in one iteration of a loop is not taken for a write
to what an earlier iteration saved.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from anabranch.ir import Node, Value, ops
from anabranch.torchlib import storage

Storages = frozenset[object]


def is_unseen_write(node: Node) -> bool:
    """Whether this is a write that leaves the history of its tensor as it is: without gradients, or through `.data`."""
    if node.op is not ops.write:
        return False
    x = node.operands[0]
    while x.node is not None and x.node.op.view and x.node.op is not ops.detach:
        x = x.node.operands[0]
    return not node.attrs["tracked"] or x.made_by(ops.detach) is not None


class Saved:
    def __init__(self) -> None:
        self._storages: dict[Value, Storages] = {}
        self._readers: dict[object, int] = defaultdict(int)  # The runs that may have saved each storage.
        self._latest: dict[Node | None, int] = {}  # The last run of each operation.
        self.overwritten = 0  # The runs that saved a tensor which has changed since.

    def of(self, x: Value) -> Storages:
        """Those that a tensor, or an item of a list, may lie in."""
        return self._storages.get(root := storage.root(x)) or frozenset([root])

    def row(self, values: Sequence[Value]) -> list[Storages]:
        return list(map(self.of, values))

    def bind(self, values: Sequence[Value], *rows: Sequence[Storages]) -> None:
        """The values are those of any one of the rows."""
        for value, *options in zip(values, *rows, strict=False):
            self._storages[value] = frozenset().union(*options)

    def define(self, node: Node) -> None:
        """The results of an operation are new, except that a list holds what it is given."""
        holds = node.op.name.startswith("list_") and node.op not in (ops.list_stack, ops.list_cat)
        held = [self.of(x) for x in node.operands if not x.is_scalar] if holds else []
        for y in node.results:
            self._storages[y] = frozenset().union(*held) or frozenset([object()])

    def save(self, node: Node, run: int, tensors: Iterable[Value]) -> None:
        self._latest[node] = run
        for each in frozenset().union(*map(self.of, tensors)):
            self._readers[each] |= run

    def overwrite(self, write: Node) -> int:
        """The runs that this write spoils. An operator in place is not among them: it saves a copy."""
        target, value = write.operands[:2]
        runs = functools.reduce(int.__or__, (self._readers.get(each, 0) for each in self.of(target)))
        runs &= ~self._latest.get(value.node, 0)
        self.overwritten |= runs
        return runs
