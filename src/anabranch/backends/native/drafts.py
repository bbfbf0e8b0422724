"""A kernel before it is added: its outputs for one way to lay out memory, so that several ways can be compared.

Points, boxes and the like are many short rows. Stored column by column, each row takes one lane of a vector.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

from anabranch.backends.native import expressions, poly, tensors
from anabranch.backends.native.kernels import LANES, Output, Plan, Store, roots
from anabranch.backends.native.poly import Size
from anabranch.backends.native.tensors import Index, Lazy, Reader, Stored, Tensor

Build = Callable[[Reader, Index], list[Output]]
_MANY_ROWS, _SHORT_ROW, _MOST_ELEMENTS = 32, 32, 1 << 22
_CLEAR_GAIN = 0.97


class Draft:
    def __init__(self, shape: Sequence[Size], build: Build, reader: Reader) -> None:
        names = (f"i{place}" for place in itertools.count())
        named = [(None if size == 1 else next(names), size) for size in shape]
        self.axes, self.reader = tuple((name, size) for name, size in named if name), reader
        self.outputs = build(reader, tuple(poly.variable(name) if name else 0 for name, _ in named))
        self.nodes = expressions.walk(roots(self.outputs))

    @functools.cached_property
    def cost(self) -> float:
        return Plan(self.axes, self.outputs).cost()

    def beats(self, other: Draft) -> bool:
        return self.cost < _CLEAR_GAIN * other.cost

    def misplaced(self) -> Lazy | None:
        """A costly recipe that it would compute more than once for an element.

        So is a reduction within another, unless the kernel has rows enough for all lanes and threads.
        """
        order = [name for name, _ in self.axes]
        has_rows = any(isinstance(size, int) and size >= _MANY_ROWS for _, size in self.axes[:1])
        around = {name: node for node in self.nodes if node.kind == "reduce" for name, _ in node.detail[1]}
        for (lazy, index), expr in reversed(self.reader.known.items()):
            if not lazy.own_cost or lazy.cost < tensors.SLOW_OPERATION:
                continue
            if any(not expressions.loop_variables(at) <= expr.free for at in index):
                continue
            enclosing = [around[name] for name in expr.free if name in around]
            if enclosing:
                wanted = {name for node in enclosing for name in (*node.free, *dict(node.detail[1]))}
                may_nest = has_rows and order[0] in wanted
                if (expr.kind in ("reduce", "position") and not may_nest) or not wanted <= expr.free:
                    return lazy
            elif expr.free != set(order[: len(expr.free)]):
                return lazy
        return None


def storing(targets: Sequence[Stored], values: Sequence[Tensor], combine: str = "set") -> Build:
    pairs = list(zip(targets, values, strict=True))
    return lambda read, at: [Store(to.buffer.data, to.address(at), read(x, at), combine) for to, x in pairs]


def without_repeats(x: Stored) -> Index:
    """Its shape, with 1 where it is broadcast."""
    return tuple(1 if stride == 0 else size for size, stride in zip(x.shape, x.strides, strict=True))


def long_axis(shape: Index) -> int | None:
    """The axis that counts the rows, if this is a known number of short ones."""
    sizes = [size for size in shape if isinstance(size, int)]
    if len(sizes) < len(shape) or not 0 < poly.guess(poly.product(sizes)) <= _MOST_ELEMENTS or not sizes:
        return None
    axis = max(range(len(sizes)), key=lambda axis: (sizes[axis], axis))
    return axis if sizes[axis] >= _MANY_ROWS and poly.guess(poly.product(sizes[axis + 1 :])) <= _SHORT_ROW else None


def by_columns(shape: Index, axis: int) -> tuple[Index, Size]:
    """Strides that put `axis` last, and the elements that they span.

    Columns begin an odd number of vectors apart, since at a power of two they would push each other out of the cache.
    """
    vectors = -(-poly.guess(shape[axis]) // LANES)
    sizes = [*shape[:axis], *shape[axis + 1 :], (vectors | 1) * LANES]
    *others, step = poly.dense_strides(sizes)
    strides = (*others[:axis], step, *others[axis:])
    return tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)), poly.product(sizes)
