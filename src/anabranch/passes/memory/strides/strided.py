"""A view as an offset and strides that the graph computes at run time. Each number is a Python int or an int value."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anabranch.ir import DType, Op, Value, ops, structure


def pick(condition: Any, a: Any, b: Any) -> Any:
    return ops.apply("where", condition, a, b)


def equal(a: Any, b: Any) -> Any:
    return ops.apply("eq", a, b)


def from_the_start(position: Any, length: Any) -> Any:
    return pick(position < 0, position + length, position)


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def sorted_axes(shape: Sequence[int], strides: Sequence[int], moving: Sequence[int]) -> tuple[int, ...]:
    """All axes, of which the `moving` ones go from the largest stride to the smallest. The others keep their places."""
    moved = iter(sorted(moving, key=lambda axis: (-strides[axis], -shape[axis])))
    return tuple(next(moved) if axis in moving else axis for axis in range(len(shape)))


def _inner_counts(shape: Sequence[Any]) -> list[Any]:
    return [ops.product(shape[axis + 1 :]) for axis in range(len(shape))]


def _for_ones(shape: Sequence[Any], strides: Sequence[Any], span: Any = 1) -> list[Any]:
    """An axis of size 1 has no second element to tell its stride. Eager's spans the next axis, if there is one."""
    found = list(strides)
    for axis in reversed(range(len(shape))):
        found[axis] = pick(equal(shape[axis], 1), span, found[axis])
        span = found[axis] * shape[axis]
    return found


@dataclass(frozen=True)
class Strided:
    offset: Any
    shape: Sequence[Any]
    strides: Sequence[Any]

    @staticmethod
    def dense(shape: Sequence[Any], order: Sequence[int] | None = None) -> Strided:
        order = order or range(len(shape))
        steps = dict(zip(order, _inner_counts([shape[axis] for axis in order]), strict=True))
        return Strided(0, shape, [steps[axis] for axis in range(len(shape))])

    def has_order(self, order: Sequence[int]) -> Any:
        """Whether it is without gaps, with its axes in this order. The stride of an axis of size 1 does not count."""
        result: Any = True
        for size, stride, wanted in zip(self.shape, self.strides, self.dense(self.shape, order).strides, strict=True):
            result = result & (equal(stride, wanted) | equal(size, 1))
        return result

    def dense_like(self, shape: Sequence[Any]) -> Strided:
        """Without gaps, and with the order of these strides. An axis that repeats counts as outermost."""
        keys = [pick(equal(stride, 0), 2**62, stride) for stride in self.strides]

        def factor(axis: int, other: int) -> Any:
            is_inside = keys[other] < keys[axis] if other < axis else keys[other] <= keys[axis]
            return pick(is_inside, shape[other], 1)

        axes = range(len(shape))
        return Strided(0, shape, [ops.product(factor(axis, other) for other in axes if other != axis) for axis in axes])

    def is_channels_last(self) -> Any:
        """PyTorch's test, by which it picks the format of a result. The strides of axes of size 1 count."""
        result: Any = self.strides[1] > 0
        span = 0
        for axis in reversed(channels_last(len(self.shape))):
            result &= (self.strides[axis] >= span) & (span > self.strides[1] if axis == 0 else True)
            span = self.strides[axis] * self.shape[axis]
        return result

    def position(self, flat: Any) -> Any:
        """Where the element with this row-major number lies."""
        total = self.offset
        for size, stride, inner in zip(self.shape, self.strides, _inner_counts(self.shape), strict=True):
            total = total + flat // ops.apply("maximum", inner, 1) % ops.apply("maximum", size, 1) * stride
        return total

    def places(self, device: str) -> Value:
        """Where each element lies, as a tensor of this shape. A tensor of offsets puts its own axes first."""
        is_tensor = isinstance(self.offset, Value) and self.offset.is_tensor
        total = self.offset if is_tensor else ops.full(self.offset, dtype=DType.int64, device=device)
        for size, stride in zip(self.shape, self.strides, strict=True):
            total = ops.unsqueeze(total, axis=total.rank) + ops.iota(size, device=device) * stride
        return total

    def is_row_major(self) -> Any:
        result: Any = True
        for size, stride, inner in zip(self.shape, self.strides, _inner_counts(self.shape), strict=True):
            result = result & (equal(size, 1) | equal(stride, inner))
        return result | equal(ops.product(self.shape), 0)

    def repeats(self) -> Any:
        """Whether an expanded axis makes several elements share a place."""
        result: Any = False
        for size, stride in zip(self.shape, self.strides, strict=True):
            result = result | ((size > 1) & equal(stride, 0))
        return result & (ops.product(self.shape) > 0)

    def may_overlap_itself(self) -> Any:
        """False if each axis steps over all that those with smaller strides reach."""
        axes = list(enumerate(zip(self.shape, self.strides, strict=True)))
        result: Any = False
        for axis, (size, stride) in axes:
            inner = ((step <= stride if at > axis else step < stride, n, step) for at, (n, step) in axes if at != axis)
            reach = sum(pick(is_inner, (n - 1) * step, 0) for is_inner, n, step in inner)
            result = result | ((size > 1) & (stride > 0) & (stride <= reach))
        return result & (ops.product(self.shape) > 0)

    def partly_overlaps(self, other: Strided) -> Any:
        """What eager tests before a write: both are without gaps or repeats, they meet, and they are not the same."""
        counts = [ops.product(view.shape) for view in (self, other)]
        result: Any = (self.offset < other.offset + counts[1]) & (other.offset < self.offset + counts[0])
        for view, count in zip((self, other), counts, strict=True):
            reach = sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
            result = result & equal(reach + 1, count) & (count > 0) & ops.apply("not", view.repeats())
        same = equal(self.offset, other.offset) & equal(*counts)
        for size, mine, theirs in zip(self.shape[::-1], self.strides[::-1], other.strides[::-1], strict=False):
            same = same & (equal(mine, theirs) | equal(size, 1))
        return result & ops.apply("not", same)

    def overwrites_unread(self, source: Strided, order: Sequence[int], is_copy: bool, device: str) -> Any:
        """Whether a kernel that fills this view in the order of its memory changes elements of `source` that it has
        yet to read. Both have one shape, and `order` lists the axes from the outermost."""
        axes = [(self.shape[axis], self.strides[axis], source.strides[axis]) for axis in order]
        is_alike: Any = True
        for size, stride, step in axes:
            is_alike = is_alike & (equal(step, stride) | equal(step, 0) | equal(size, 1))

        def by_offsets() -> list[Any]:
            mine, theirs = self.offset, source.offset
            meets: Any = True
            is_level: Any = True  # The element can be the same along the axes so far.
            lags: Any = False
            for size, stride, step in axes:
                stride, repeats = pick(size > 1, ops.apply("maximum", stride, 1), 2**62), equal(step, 0)
                lead, mine, theirs = mine // stride - theirs // stride, mine % stride, theirs % stride
                meets = meets & (lead > -size) & (lead < pick(repeats, 1, size))
                lags = lags | (is_level & (lead > pick(repeats, 1 - size, 0)))
                is_level = is_level & (repeats | equal(lead, 0))
            # An element that is copied onto itself stays as it is.
            return [meets & equal(mine, theirs) & lags & ops.apply("not", is_level & is_copy)]

        def by_elements() -> list[Any]:
            read = source.places(device)
            rest, lags = read - self.offset, read < self.places(device)
            for size, stride, _ in axes:
                stride = pick(size > 1, ops.apply("maximum", stride, 1), 2**62)
                rest, lags = rest % stride, lags & (rest >= 0) & (rest // stride < size)
            return [ops.item(ops.reduce(lags & equal(rest, 0), fn="any", axes=tuple(range(len(axes)))))]

        return structure.branch(is_alike, by_offsets, by_elements)[0] & (ops.product(self.shape) > 0)

    def can_view(self, shape: Sequence[Any]) -> Any:
        """Whether strides exist for `shape`: wherever the steps in memory break off, a new axis must begin."""
        result: Any = True
        expected: Any = 0
        starts = _inner_counts(shape)
        for size, stride, inner in reversed([*zip(self.shape, self.strides, _inner_counts(self.shape), strict=True)]):
            fine = equal(size, 1) | equal(inner, 1) | equal(stride, expected)
            for start in starts:
                fine = fine | equal(start, inner)
            result, expected = result & fine, pick(equal(size, 1), expected, stride * size)
        return result | equal(ops.product(self.shape), 0)

    def viewed(self, op: Op, operands: Sequence[Value], attrs: dict[str, Any], shape: Sequence[Any]) -> Strided:
        """After a view that has passed its checks and has `shape`. The operands are those after the tensor."""
        offset, strides = self.offset, list(self.strides)
        if op is ops.permute:
            strides = [strides[axis] for axis in attrs["dims"]]
        elif op is ops.unsqueeze:
            axis = attrs["axis"]
            strides.insert(axis, self.shape[axis] * strides[axis] if axis < len(strides) else 1)
        elif op is ops.select:
            offset = offset + from_the_start(operands[0], self.shape[attrs["axis"]]) * strides.pop(attrs["axis"])
        elif op is ops.slice_:
            for axis, start, step in zip(attrs["axes"], operands[::3], operands[2::3], strict=True):
                offset, strides[axis] = offset + start * strides[axis], strides[axis] * step
        elif op is ops.expand:
            added = len(shape) - len(strides)
            pairs = zip(self.shape, shape[added:], strides, strict=True)
            strides = [*[0] * added, *(pick(equal(old, new), stride, 0) for old, new, stride in pairs)]
        elif op in (ops.reshape, ops.view):
            strides = _for_ones(shape, [self.position(inner) - offset for inner in _inner_counts(shape)], *strides[-1:])
        elif op is ops.as_strided:
            offset, strides = (
                offset + operands[0] * strides[0],
                [each * strides[0] for each in operands[1 + len(shape) :]],
            )
        elif op is ops.gather_view:
            offset, *strides = self._gathered(operands[0], shape)
            strides = _for_ones(shape, strides)
        return Strided(offset, shape, strides)

    def _gathered(self, places: Value, shape: Sequence[Any]) -> list[Any]:
        """Eager gave these places strides, so the first element and its neighbours tell them all."""
        count = ops.product(shape)

        def sample() -> list[Any]:
            flat = ops.reshape(places, count)
            numbers = [0, *(inner % count for inner in _inner_counts(shape))]
            first, *others = (self.position(ops.item(ops.select(flat, at, axis=0))) for at in numbers)
            return [first, *(other - first for other in others)]

        return structure.branch(count > 0, sample, lambda: [0] * (len(shape) + 1))
