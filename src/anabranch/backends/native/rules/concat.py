"""Concatenation. Each part is computed straight into its place, and a tensor that a loop lengthens grows in place."""

from __future__ import annotations

from collections.abc import Sequence

from anabranch.backends.native import poly, tensors
from anabranch.backends.native.assembler import checked_product
from anabranch.backends.native.lowering import Lowering, rule
from anabranch.backends.native.poly import Size, text
from anabranch.backends.native.tensors import Stored, Tensor
from anabranch.ir import Node, Region, Value, ops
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
    lengths = [part.shape[axis] for part in parts]
    if lengths.count(0) == len(parts) - 1 and ("room", node) not in low.facts:
        return next(part for part in parts if part.shape[axis] != 0)
    if len(parts) > 2 and sum(size if isinstance(size, int) else 2**62 for size in lengths) >= 2**63:
        low.require(f"(__int128){' + '.join(map(text, lengths))} <= INT64_MAX", RuntimeError, "the sizes overflow")
    first = tensors.current(parts[0])
    start: Size = 0
    if isinstance(first, Stored) and (("room", node) in low.facts or _may_grow(first, shape, axis)):
        parts = tuple(low.copies(part)[0] if tensors.reads(part, first.buffer) else part for part in parts[1:])
        made, start = _grown(low, node, first, shape), first.shape[axis]
    else:
        made = low.empty(first.dtype, shape)
        low.code(allocates=[made.buffer])
    for part in parts:
        low.write(Stored(made.dtype, part.shape, made.buffer, made.strides, start * made.strides[axis]), part)
        start = start + part.shape[axis]
    return made


def _may_grow(first: Stored, shape: Sequence[Size], axis: int) -> bool:
    """Whether it is one run of memory, which came from elsewhere and so may have been lengthened before."""
    from_elsewhere = first.whole and first.buffer.owned and first.buffer.size is None
    return from_elsewhere and not isinstance(shape[axis], int) and poly.product(shape[:axis]) == 1


def _layout(x: Stored, axis: int) -> str:
    return f"{checked_product(x.shape[:axis])}, {checked_product([x.dtype.itemsize, *x.shape[axis + 1 :]])}"


def _grown(low: Lowering, node: Node, first: Stored, shape: Sequence[Size]) -> Stored:
    axis, made, room = node.attrs["axis"], low.buffer(first.dtype), low.variable("i64")
    low.release_store(node)
    sizes = f"{_layout(first, axis)}, {text(first.shape[axis])}, {text(shape[axis])}, &{room}"
    low.code(
        f"{made.slot} = {first.buffer.taken}, {room} = {text(low.facts.get(('room', node), first.shape[axis]))};",
        f"if (!({made.data} = ab_extend(cx, &{made.slot}, {first.pointer}, {sizes}))) goto fail;",
        makes=[made],
    )
    if ("room", node) not in low.facts:
        return Stored.dense(first.dtype, shape, made)
    low.facts["room", node] = poly.variable(room)
    return _spaced(Stored.dense(first.dtype, shape, made), axis, poly.variable(room))


def _spaced(x: Stored, axis: int, room: Size) -> Stored:
    return Stored(x.dtype, x.shape, x.buffer, poly.dense_strides(replaced(x.shape, axis, room)))


class Growth:
    """A carried tensor that each trip lengthens along an inner axis, such as a cache of keys.

    Inside the loop its rows have spare room, and the length that they have room for is carried too.
    """

    def __init__(self, low: Lowering, concat: Node, carried: Stored) -> None:
        self.low, self.concat, self.axis, self.dense = low, concat, concat.attrs["axis"], carried
        self.room = low.variable("i64")
        low.code(f"{self.room} = {text(carried.shape[self.axis])};")
        low.facts["room", concat] = poly.variable(self.room)
        self.inside = _spaced(carried, self.axis, poly.variable(self.room))

    @staticmethod
    def find(body: Region, param: Value, result: Value) -> Node | None:
        node = result.node
        if node is None or node.op is not ops.concat or node.operands[0] is not param or node not in body.nodes:
            return None
        shape, axis = param.type.shape, node.attrs["axis"]
        is_inner = any(size != 1 for size in shape[:axis]) and not isinstance(shape[axis], int)
        return node if is_inner and body.results.count(result) == 1 else None

    def following(self, x: Stored) -> tuple[Stored, Size]:
        """What the next trip gets: the tensor, to be passed as if it were dense, and its room."""
        return Stored.dense(x.dtype, x.shape, x.buffer), self.low.facts["room", self.concat]

    def closed(self) -> Stored:
        """The tensor after the loop, with the gaps taken out."""
        x, made = self.dense, self.low.buffer(self.dense.dtype)
        arguments = f"{x.pointer}, {_layout(x, self.axis)}, {text(x.shape[self.axis])}, {self.room}"
        self.low.code(
            f"{made.slot} = {x.buffer.taken}, {made.data} = 0;",
            f"if ({x.pointer} && !({made.data} = ab_close_up(cx, &{made.slot}, {arguments}))) goto fail;",
            makes=[made],
        )
        return Stored.dense(x.dtype, x.shape, made)
