"""Linear algebra on all rows at once: the rows are one more leading axis."""

from __future__ import annotations

from typing import Any

from anabranch.batching.rules import rule
from anabranch.batching.slots import Rows, Slot
from anabranch.ir import Node, ops
from anabranch.ir.ops import linalg

_SOLUTIONS = (linalg.solve, linalg.lu_solve, linalg.triangular_solve, linalg.cholesky_solve)


@rule(*linalg.PRIMITIVES, *linalg.COMPOSITES)
def on_matrices(rows: Rows, node: Node, *operands: Slot) -> Any:
    """A system that the rows share is solved once, with the right-hand sides of all rows side by side."""
    *system, sides = operands
    if node.op not in _SOLUTIONS or any(slot.per_row for slot in system):
        return node.op(*(rows.spread(slot).value for slot in operands), **node.attrs)
    rank = sides.rank
    count, *leading, width = sides.value.shape
    together = ops.reshape(ops.permute(sides.value, dims=(*range(1, rank), 0, rank)), *leading, count * width)
    solved = node.op(*(slot.value for slot in system), together, **node.attrs)
    return ops.permute(ops.reshape(solved, *leading, count, width), dims=(rank - 1, *range(rank - 1), rank))
