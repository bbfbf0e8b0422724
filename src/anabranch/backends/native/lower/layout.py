"""Layout candidates: the outputs of a kernel for one way to lay out memory, so that several ways can be compared.

Points, boxes and the like are many short rows. Stored column by column, each row takes one lane of a vector.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Size, affine, expressions
from anabranch.backends.native.lower import tensors
from anabranch.backends.native.lower.tensors import Index, Lazy, Reader, Stored, Tensor
from anabranch.backends.native.target import Target

Build = Callable[[Reader, Index], list[loops.Output]]
_MANY_ROWS, _SHORT_ROW, _MOST_ELEMENTS = 32, 32, 1 << 22
_CLEAR_GAIN = 0.97


class Candidate:
    def __init__(self, shape: Sequence[Size], build: Build, reader: Reader) -> None:
        unused = iter(tensors.kernel_axes(len(shape)))
        nest = [(None if size == 1 else next(unused), size) for size in shape]
        self.axes, self.reader = tuple((axis, size) for axis, size in nest if axis), reader
        self.outputs = build(reader, tuple(axis.size if axis else 0 for axis, _ in nest))
        self.nodes = expressions.walk(loops.roots(self.outputs))
        self.locations = tuple(dict.fromkeys(place for lazy, _ in reader.known for place in lazy.locations))

    def beats(self, other: Candidate, target: Target) -> bool:
        ours, theirs = (loops.Plan(each.axes, each.outputs, target).cost() for each in (self, other))
        return ours < _CLEAR_GAIN * theirs

    def recomputed(self) -> Lazy | None:
        """A costly lazy tensor that it would compute more than once for an element.

        So is a reduction within another, unless the kernel has rows enough for all lanes and threads.
        """
        order = [axis for axis, _ in self.axes]
        has_rows = any(affine.expected(size) >= _MANY_ROWS for _, size in self.axes[:1])
        around = {axis: node for node in self.nodes if node.kind == "reduce" for axis, _ in node.detail[1]}
        for (lazy, index), expr in reversed(self.reader.known.items()):
            if not lazy.own_cost or lazy.cost < tensors.SLOW_OPERATION:
                continue
            if any(not expressions.axes_of(at) <= expr.free for at in index):
                continue
            enclosing = [around[axis] for axis in expr.free if axis in around]
            if enclosing:
                wanted = {axis for node in enclosing for axis in (*node.free, *dict(node.detail[1]))}
                may_nest = has_rows and order[0] in wanted
                if (expr.kind in ("reduce", "position") and not may_nest) or not wanted <= expr.free:
                    return lazy
            elif expr.free != set(order[: len(expr.free)]):
                return lazy
        return None


def storing(targets: Sequence[Stored], values: Sequence[Tensor], combine: str = "set") -> Build:
    pairs = list(zip(targets, values, strict=True))
    return lambda read, at: [loops.Store(to.buffer, to.address(at), read(x, at), combine) for to, x in pairs]


def without_repeats(x: Stored) -> Index:
    """Its shape, with 1 where it is broadcast."""
    return tuple(1 if stride == 0 else size for size, stride in zip(x.shape, x.strides, strict=True))


def long_axis(shape: Index) -> int | None:
    """The axis that counts the rows, if many short ones are expected."""
    sizes = list(map(affine.expected, shape))
    if not sizes or not 0 < math.prod(sizes) <= _MOST_ELEMENTS:
        return None
    axis = max(range(len(sizes)), key=lambda axis: (sizes[axis], axis))
    return axis if sizes[axis] >= _MANY_ROWS and math.prod(sizes[axis + 1 :]) <= _SHORT_ROW else None


def inner_axis(x: Lazy) -> int | None:
    """The axis along which its operands lie in memory, if they agree on one and that is not the last."""
    whole = [part for part in tensors.parts(x) if isinstance(part, Stored) and without_repeats(part) == x.shape]
    found = {next((axis for axis, step in enumerate(part.strides) if step in (1, 2)), None) for part in whole}
    axis = found.pop() if len(found) == 1 else None
    return axis if axis is not None and affine.expected(x.shape[axis]) >= _MANY_ROWS else None


def steps_in_memory(x: Tensor) -> list[int]:
    """The expected strides of the operand that varies along the most axes. They are 0 where nothing is known.

    Along an axis that is gathered, the index is taken to rise by 1.
    """

    def step(address: Size, axis: loops.Var) -> int:
        moving = [atom for atom in affine.atoms(address) if axis in atom.free]
        return sum(abs(affine.guess(affine.coefficient(address, atom))) for atom in moving)

    axes = tensors.kernel_axes(len(x.shape))
    loads = (node for node in expressions.walk([Reader()(x, [axis.size for axis in axes])]) if node.kind == "load")
    rows = ([step(load.address, axis) for axis in axes] for load in loads)
    return max(rows, key=lambda row: -row.count(0), default=[0] * len(axes))


def order_of_view(x: Lazy) -> list[int] | None:
    """For a view of a lazy tensor, its axes as its operands lie in memory, if that is clear and not as they come."""
    if x.own_cost or len(x.sources) != 1:
        return None
    steps = steps_in_memory(x)
    long = [axis for axis, size in enumerate(x.shape) if size != 1]
    order = sorted(long, key=lambda axis: -steps[axis])
    is_clear = len({0, *(steps[axis] for axis in long)}) > len(long)
    return [*(axis for axis in range(len(steps)) if axis not in long), *order] if is_clear and order != long else None
