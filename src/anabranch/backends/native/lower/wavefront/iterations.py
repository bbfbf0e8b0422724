"""Ints that are linear in the counters of some nested loops, whose numbers of iterations are known."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Size, affine, expressions


class Unsuitable(Exception):
    """The loop must run one iteration at a time."""


def insist(condition: object) -> None:
    if not condition:
        raise Unsuitable


def is_linear(x: Any) -> bool:
    return isinstance(x, (int, affine.Poly))


class Iterations:
    """Each counter runs from 0, outermost first."""

    def __init__(self, ranges: loops.Ranges, counts: Sequence[int]) -> None:
        self.ranges, self.counts = ranges, tuple(counts)
        self.counters = [expressions.axis(f"c{depth}") for depth in range(len(counts))]

    def first(self, place: Size) -> Size:
        return affine.linear(place, self.counters.__contains__)[0]

    def steps(self, place: Size) -> list[int]:
        """How far each counter moves it."""
        scales = affine.linear(place, self.counters.__contains__)[1]
        steps = [step for counter in self.counters if isinstance(step := scales.get(counter, 0), int)]
        insist(len(steps) == len(self.counters))
        return steps

    def at(self, place: Size, iteration: Sequence[Size]) -> Size:
        return self.first(place) + affine.dot(self.steps(place), iteration)

    def reach(self, place: Size) -> tuple[int, ...]:
        """The counts, with 1 for a counter that does not move it."""
        return tuple(count if step else 1 for count, step in zip(self.counts, self.steps(place), strict=True))

    def span(self, place: Size) -> tuple[Size, Size]:
        """Its least and greatest value."""
        ends = [step * (count - 1) for step, count in zip(self.steps(place), self.counts, strict=True)]
        first = self.first(place)
        return first + sum(min(end, 0) for end in ends), first + sum(max(end, 0) for end in ends)

    def is_natural(self, place: Size) -> bool:
        """In every iteration, certainly."""
        return self.ranges.is_natural(self.span(place)[0])

    def inside(self, place: Any, length: Size) -> Size:
        """A position that no iteration takes out of its axis, counted from the start."""
        insist(is_linear(place))
        place = place + length if self.is_natural(-1 - place) else place
        insist(self.is_natural(place) and self.is_natural(length - 1 - place))
        return place

    def are_apart(self, these: Sequence[Size], those: Sequence[Size]) -> bool:
        """Whether two indices certainly differ, even in different iterations."""
        pairs = [*zip(these, those, strict=True), *zip(those, these, strict=True)]
        return any(self.ranges.is_natural(self.span(b)[0] - self.span(a)[1] - 1) for a, b in pairs)
