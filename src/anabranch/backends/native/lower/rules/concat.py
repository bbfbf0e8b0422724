"""Concatenation. Each part is computed straight into its place, and a tensor that a loop lengthens grows in place."""

from __future__ import annotations

from collections.abc import Sequence

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Expr, Size, affine, expressions, routines
from anabranch.backends.native.lower import tensors
from anabranch.backends.native.lower.context import Lowering, rule
from anabranch.backends.native.lower.tensors import Stored, Tensor, current
from anabranch.ir import DType, Node, Region, Value, ops
from anabranch.ir.ops.movement import replaced


@rule("concat")
def _concat(low: Lowering, node: Node, *parts: Tensor) -> Tensor:
    axis, shape = node.attrs["axis"], list(parts[0].shape)
    message = f"Sizes of tensors must match except in dimension {axis}. Expected size {{}} but got size {{}}"
    for part in parts[1:]:
        for place, size in enumerate(part.shape):
            if place != axis and node.fallible:
                low.require_equal(shape[place], size, message)
            shape[place] = shape[place] + size if place == axis else size if isinstance(size, int) else shape[place]
    lengths, has_capacity = [part.shape[axis] for part in parts], ("capacity", node) in low.facts
    if lengths.count(0) == len(parts) - 1 and not has_capacity:
        return next(part for part in parts if part.shape[axis] != 0)
    if len(parts) > 2 and sum(size if isinstance(size, int) else 2**62 for size in lengths) >= 2**63:
        low.require(expressions.natural(2**63 - 1 - shape[axis]), RuntimeError, "the sizes overflow")
    first = current(parts[0])
    start: Size = 0
    if isinstance(first, Stored) and (has_capacity or _may_grow(first, shape, axis)):
        parts = tuple(low.copies(part)[0] if tensors.reads(part, first.buffer) else part for part in parts[1:])
        made, start = _grown(low, node, first, shape), first.shape[axis]
    else:
        made = low.empty(first.dtype, shape)
        low.add(loops.Alloc(allocates=[made.buffer]))
    for part in parts:
        low.write(Stored(made.dtype, part.shape, made.buffer, made.strides, start * made.strides[axis]), part)
        start = start + part.shape[axis]
    return made


def _may_grow(first: Stored, shape: Sequence[Size], axis: int) -> bool:
    """Whether it is one run of memory, which came from elsewhere and so may have been lengthened before."""
    from_elsewhere = first.whole and first.buffer.owned and first.buffer.size is None
    return from_elsewhere and not isinstance(shape[axis], int) and affine.product(shape[:axis]) == 1


def _rows(x: Stored, axis: int) -> list[Size]:
    """How many rows run along the axis, the bytes of an item of one, and their length."""
    item = expressions.saturating_product([x.dtype.itemsize, *x.shape[axis + 1 :]])
    return [expressions.saturating_product(x.shape[:axis]), item, x.shape[axis]]


def _grown(low: Lowering, node: Node, first: Stored, shape: Sequence[Size]) -> Stored:
    axis, capacity = node.attrs["axis"], low.variable(DType.int64)
    low.release_store(node)
    low.add(loops.Let(capacity, expressions.from_size(low.facts.get(("capacity", node), first.shape[axis]))))
    buffer = low.taken_over(first, routines.EXTEND, *_rows(first, axis), shape[axis], loops.Out(capacity))
    made = Stored.dense(first.dtype, shape, buffer)
    if ("capacity", node) not in low.facts:
        return made
    low.facts["capacity", node] = capacity.size
    return _spaced(made, axis, capacity.size)


def _spaced(x: Stored, axis: int, capacity: Size) -> Stored:
    return Stored(x.dtype, x.shape, x.buffer, affine.dense_strides(replaced(x.shape, axis, capacity)))


class Growth:
    """A carried tensor that each iteration lengthens along an inner axis, such as a cache of keys.

    Inside the loop its rows have spare capacity, which is carried too.
    """

    def __init__(self, low: Lowering, concat: Node, carried: Stored) -> None:
        self.low, self.concat, self.axis, self.dense = low, concat, concat.attrs["axis"], carried
        self.capacity = low.variable(DType.int64)
        low.add(loops.Let(self.capacity, expressions.from_size(carried.shape[self.axis])))
        low.facts["capacity", concat] = self.capacity.size
        self.inside = _spaced(carried, self.axis, self.capacity.size)

    @staticmethod
    def find(body: Region, param: Value, result: Value) -> Node | None:
        node = result.node
        if node is None or node.op is not ops.concat or node.operands[0] is not param or node not in body.nodes:
            return None
        shape, axis = param.type.shape, node.attrs["axis"]
        is_inner = any(size != 1 for size in shape[:axis]) and not isinstance(shape[axis], int)
        return node if is_inner and body.results.count(result) == 1 else None

    def following(self, x: Stored) -> tuple[Stored, Size]:
        """What the next iteration gets: the tensor, to be passed as if it were dense, and its capacity."""
        return Stored.dense(x.dtype, x.shape, x.buffer), self.low.facts["capacity", self.concat]

    def closed(self) -> Stored:
        """The tensor after the loop, with the gaps taken out."""
        low, x = self.low, self.dense
        with low.inside() as closing:
            made = low.taken_over(x, routines.CLOSE_UP, *_rows(x, self.axis), self.capacity)
        low.scope_of[made] = low.scopes[-1]
        undefined = loops.Assign([(loops.Own(made), None), (loops.Data(made), None)])
        low.add(loops.If(Expr("defined", DType.bool, detail=x.buffer), closing, [undefined]))
        return Stored.dense(x.dtype, x.shape, made)
