"""Tensors during lowering: stored ones are in memory, and lazy ones give an expression that their readers fuse."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Block, Buffer, Expr, Size, Var, affine, expressions
from anabranch.ir import DType, Location

Index = tuple[Size, ...]
# The cost of a lazy tensor counts its loads and operations.
CHEAP, SLOW_OPERATION, REDUCTION, LONGEST = 2, 10, 100, 500
DEEPEST = 40


@dataclass(eq=False)
class Scope:
    """A block that is being lowered. What it has computed can be used while it is open."""

    repeats: bool
    block: Block = field(default_factory=list)
    is_open: bool = True


@dataclass(eq=False)
class Stored:
    dtype: DType
    shape: Index
    buffer: Buffer
    strides: Index
    offset: Size = 0
    whole: bool = False  # It is all of its buffer, in row-major order.
    cost, depth = 1, 0

    @classmethod
    def dense(cls, dtype: DType, shape: Sequence[Size], buffer: Buffer) -> Stored:
        return cls(dtype, tuple(shape), buffer, affine.dense_strides(shape), whole=True)

    @property
    def pointer(self) -> loops.Pointer:
        return loops.Pointer(self.buffer, self.offset)

    @property
    def bytes(self) -> Size:
        return expressions.saturating_product([self.dtype.itemsize, *self.shape])

    @property
    def is_dense(self) -> bool:
        wanted = zip(self.shape, self.strides, affine.dense_strides(self.shape), strict=True)
        return self.whole or all(size == 1 or have == want for size, have, want in wanted)

    @property
    def is_fixed(self) -> bool:
        return all(isinstance(size, int) for size in (*self.shape, *self.strides, self.offset))

    def address(self, index: Index) -> Size:
        return self.offset + affine.dot(index, self.strides)


@dataclass(eq=False)
class Lazy:
    dtype: DType
    shape: Index
    element: Callable[[Reader, Index], Expr]
    sources: Sequence[Tensor] = ()
    own_cost: int = 0
    locations: tuple[Location, ...] = ()
    copy: tuple[Stored, Scope] | None = None

    def __post_init__(self) -> None:
        self.cost: int = sum(part.own_cost if isinstance(part, Lazy) else 1 for part in parts(self))
        self.depth: int = 1 + max((current(source).depth for source in self.sources), default=0)


Tensor = Stored | Lazy


def current(x: Tensor) -> Tensor:
    """The copy in memory, if there is one that can be used here."""
    return x.copy[0] if isinstance(x, Lazy) and x.copy and x.copy[1].is_open else x


def parts(x: Tensor) -> Iterator[Tensor]:
    """The tensor and all that it is computed from."""
    seen, waiting = set(), [x]
    while waiting:
        if (x := current(waiting.pop())) not in seen:
            seen.add(x)
            yield x
            waiting += x.sources if isinstance(x, Lazy) else []


def reads(x: Tensor, buffer: Buffer) -> bool:
    return any(isinstance(part, Stored) and part.buffer is buffer for part in parts(x))


class Reader:
    """Turns lazy tensors into the expressions of one kernel, and remembers which gave which."""

    def __init__(self, instead: dict[Stored, Stored] | None = None) -> None:
        self.known: dict[tuple[Lazy, Index], Expr] = {}
        self.loaded: dict[Stored, None] = {}
        self.instead = instead or {}

    def __call__(self, x: Tensor, index: Sequence[Size]) -> Expr:
        x = current(x)
        index = tuple(0 if size == 1 else at for size, at in zip(x.shape, index, strict=True))
        if isinstance(x, Stored):
            self.loaded[x], x = None, self.instead.get(x, x)
            return expressions.load(x.buffer, x.address(index))
        if (x, index) not in self.known:
            self.known[x, index] = x.element(self, index)
        return self.known[x, index]


def kernel_axes(count: int) -> list[Var]:
    return [expressions.axis(f"i{place}") for place in range(count)]


def _is_read(x: Tensor) -> bool:
    """Whether its elements come from memory, now or once that exists."""
    return isinstance(x, Stored) or (x.cost > 0 and not x.sources)


def as_affine(x: Tensor) -> tuple[Size, list[Size]] | None:
    """The first element and the step along each axis, of integers that follow from their place alone, as `arange`'s."""
    if x.dtype is not DType.int64 or x.cost > CHEAP or any(_is_read(part) for part in parts(x)):
        return None
    axes = kernel_axes(len(x.shape))
    element = expressions.as_size(Reader()(x, [axis.size for axis in axes]))
    if expressions.indirect(element):
        return None
    first, steps = affine.linear(element, expressions.is_inner)
    return first, [steps.get(axis, 0) for axis in axes]


def filled(value: Expr, shape: Sequence[Size] = ()) -> Lazy:
    return Lazy(value.dtype, tuple(shape), lambda read, index: value)


def view(x: Tensor, shape: Sequence[Size], source_index: Callable[[Index], Sequence[Size]]) -> Tensor:
    """The tensor whose element at an index is that of `x` at a linear function of it."""
    x = current(x)
    if isinstance(x, Lazy):
        return Lazy(x.dtype, tuple(shape), lambda read, index: read(x, source_index(index)), [x])
    axes = kernel_axes(len(shape))
    at = source_index(tuple(axis.size for axis in axes))
    offset, scales = affine.linear(x.address(tuple(at)), expressions.is_inner)
    made = Stored(x.dtype, tuple(shape), x.buffer, tuple(scales.get(axis, 0) for axis in axes), offset)
    made.whole = x.whole and offset == 0 and made.is_dense and affine.product(shape) == affine.product(x.shape)
    return made


def mapped(dtype: DType, function: Callable[..., Expr], operands: Sequence[Tensor], cost: int = 1) -> Lazy:
    """A function of the elements of tensors of one shape."""
    return Lazy(dtype, operands[0].shape, lambda read, at: function(*(read(x, at) for x in operands)), operands, cost)


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else mapped(dtype, lambda a: expressions.cast(a, dtype), [x])


def window(x: Tensor, starts: Sequence[Size], sizes: Sequence[Size]) -> Tensor:
    return view(x, sizes, lambda at: [start + place for start, place in zip(starts, at, strict=True)])


def border(shape: Sequence[Size], inside: Iterable[tuple[int, Size, Size]]) -> Iterator[tuple[Index, Index]]:
    """The starts and sizes of the strips around a window, which is given as axes with a start and a size each."""
    starts: list[Size] = [0] * len(shape)
    sizes = list(shape)
    for axis, start, count in inside:
        for side in (0, start), (start + count, shape[axis] - start - count):
            starts[axis], sizes[axis] = side
            yield tuple(starts), tuple(sizes)
        starts[axis], sizes[axis] = start, count


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    return view(x, [x.shape[axis] for axis in order], lambda at: [at[order.index(axis)] for axis in range(len(order))])


def unsqueezed(x: Tensor, axis: int) -> Tensor:
    return view(x, (*x.shape[:axis], 1, *x.shape[axis:]), lambda at: (*at[:axis], *at[axis + 1 :]))


def reshaped(x: Tensor, shape: Sequence[Size]) -> Tensor | None:
    """The same elements under another shape, where that needs no division."""
    x = current(x)
    if isinstance(x, Stored) and x.is_dense:
        return Stored(x.dtype, tuple(shape), x.buffer, affine.dense_strides(shape), x.offset, x.whole)
    if isinstance(x, Lazy) and not x.cost:
        single = Reader()(x, [axis.size for axis in kernel_axes(len(x.shape))])
        if not single.free:
            return filled(single, shape)
    old = [axis for axis, size in enumerate(x.shape) if size != 1]
    new = [axis for axis, size in enumerate(shape) if size != 1]
    groups: dict[int, list[int]] = {}  # The last of some old axes that act as one, and the new axes that they become.
    while old:
        for taken, given in ((a, b) for a in range(1, len(old) + 1) for b in range(1, len(new) + 1)):
            before, after = (x.shape[axis] for axis in old[:taken]), (shape[axis] for axis in new[:given])
            if affine.product(before) == affine.product(after):
                break
        else:
            taken, given = len(old), len(new)
        for outer, inner in zip(old[: taken - 1], old[1:taken], strict=True):
            if isinstance(x, Lazy) or x.strides[outer] != x.strides[inner] * x.shape[inner]:
                return None
        groups[old[taken - 1]], old, new = new[:given], old[taken:], new[given:]

    def flat(at: Index, axes: list[int]) -> Size:
        return affine.dot([at[axis] for axis in axes], affine.dense_strides([shape[axis] for axis in axes]))

    if 0 in shape or 0 in x.shape or new:
        return None
    return view(x, shape, lambda at: [flat(at, groups.get(axis, [])) for axis in range(len(x.shape))])
