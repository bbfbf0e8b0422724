"""Ints that are linear in the counters of some nested loops, whose numbers of trips are known."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.backends.native import poly
from anabranch.backends.native.assembler import Assembler
from anabranch.backends.native.poly import Size


class Unsuitable(Exception):
    """The loop must run trip by trip."""


def insist(condition: object) -> None:
    if not condition:
        raise Unsuitable


def is_linear(x: Any) -> bool:
    return isinstance(x, (int, poly.Poly))


class Trips:
    """Each counter runs from 0, outermost first."""

    def __init__(self, low: Assembler, counts: Sequence[int]) -> None:
        self.low, self.counts = low, tuple(counts)
        self.names = [f"c{depth}" for depth in range(len(counts))]

    def first(self, place: Size) -> Size:
        return poly.linear(place, self.names.__contains__)[0]

    def steps(self, place: Size) -> list[int]:
        """How far each counter moves it."""
        scales = poly.linear(place, self.names.__contains__)[1]
        steps = [step for name in self.names if isinstance(step := scales.get(name, 0), int)]
        insist(len(steps) == len(self.names))
        return steps

    def at(self, place: Size, trip: Sequence[Size]) -> Size:
        return self.first(place) + poly.dot(self.steps(place), trip)

    def reach(self, place: Size) -> tuple[int, ...]:
        """The counts, with 1 for a counter that does not move it."""
        return tuple(count if step else 1 for count, step in zip(self.counts, self.steps(place), strict=True))

    def span(self, place: Size) -> tuple[Size, Size]:
        """Its least and greatest value."""
        ends = [step * (count - 1) for step, count in zip(self.steps(place), self.counts, strict=True)]
        return self.first(place) + sum(min(end, 0) for end in ends), self.first(place) + sum(
            max(end, 0) for end in ends
        )

    def is_natural(self, place: Size) -> bool:
        """In every trip, certainly."""
        return self.low.is_natural(self.span(place)[0])

    def inside(self, place: Any, length: Size) -> Size:
        """A position that no trip takes out of its axis, counted from the start."""
        insist(is_linear(place))
        place = place + length if self.is_natural(-1 - place) else place
        insist(self.is_natural(place) and self.is_natural(length - 1 - place))
        return place

    def are_apart(self, these: Sequence[Size], those: Sequence[Size]) -> bool:
        """Whether two indices certainly differ, even in different trips."""
        pairs = [*zip(these, those, strict=True), *zip(those, these, strict=True)]
        return any(self.low.is_natural(self.span(b)[0] - self.span(a)[1] - 1) for a, b in pairs)
