"""Copies of tensors that a loop does not change, in the order that it reads them. The first trip makes them."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

from anabranch.backends.native import drafts, poly
from anabranch.backends.native.drafts import Draft
from anabranch.backends.native.steps import Block, Buffer, Code, Nested
from anabranch.backends.native.tensors import Reader, Stored
from anabranch.ir import DType

if TYPE_CHECKING:
    from anabranch.backends.native.assembler import Assembler


class Hoisted:
    def __init__(self, low: Assembler) -> None:
        self.low = low
        self._reserved: dict[Any, Buffer] = {}

    def around_loop(self, buffer: Buffer) -> Block | None:
        """The block that holds the outermost loop which leaves a buffer as it is, if this is inside one."""
        blocks = self.low.blocks[self.low.blocks.index(buffer.block) :] if buffer.block in self.low.blocks else []
        return next((outer for outer, inner in itertools.pairwise(blocks) if inner.repeats), None)

    def reserved(self, key: Any, outside: Block, dtype: DType | None = None) -> Buffer:
        """A buffer that is empty until the first step that needs it fills it, and lasts for all trips of a loop."""
        if (key, outside) not in self._reserved:
            made = self._reserved[key, outside] = self.low.buffer(dtype)
            outside.steps.append(Code([f"{made.slot} = 0;"], name="reserve", makes=[made]))
        return self._reserved[key, outside]

    def turned(self, x: Stored, axis: int | None = None) -> Stored | None:
        """Room for a copy that is dense along an axis, by default across short rows, if it would serve a whole loop."""
        shape = drafts.without_repeats(x)
        axis, outside = drafts.long_axis(shape) if axis is None else axis, self.around_loop(x.buffer)
        if axis is None or outside is None or not x.is_fixed or x.strides[axis] in (0, 1):
            return None
        walk = sorted((size, stride) for size, stride in zip(shape, x.strides, strict=True) if size != 1)
        made = self.reserved((x.buffer, x.offset, x.strides[axis], *walk), outside, x.dtype)
        order = sorted(range(len(shape)), key=lambda at: (at == axis, shape[at], x.strides[at]))
        strides, count = drafts.by_columns(tuple(shape[at] for at in order), len(order) - 1)
        made.size = x.dtype.itemsize * poly.guess(count)
        return Stored(x.dtype, x.shape, made, tuple(strides[order.index(at)] for at in range(len(shape))))

    def fill(self, x: Stored, to: Stored) -> Stored:
        low, made = self.low, to.buffer
        if ("filled", made) not in low.known:
            with low.inside(Block()) as filling:
                new = f"if (!({made.data} = ab_new(cx, &{made.slot}, {made.size}))) goto fail;"
                low.code(new, changes=[made.slot, made.data])
                copying = Draft(drafts.without_repeats(x), drafts.storing([to], [x]), Reader())
                low.add_draft(copying, changes=[made.data])
            low.add(Nested("if", f"AB_RARE(!{made.slot})", [filling, Block()]))
            # Only the slot lasts from trip to trip: a task does not hand back what nothing after it reads.
            low.known["filled", made] = low.code(f"{made.data} = (void *){made.slot}->words;", changes=[made.data])
        return to
