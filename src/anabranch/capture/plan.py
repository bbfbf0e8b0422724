"""What one attempt at a capture has learnt for the next, and what the user is told of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from anabranch.capture.heap import Slot
from anabranch.capture.shapes import Shape
from anabranch.ir import Location

InputKey = tuple[str, int | None]  # The label of an input, and an axis if it is a tensor.


@dataclass
class Report:
    # For each `if`, `while` and `for`: "graph", "static" (decided at capture time) or "unrolled".
    decisions: dict[Location, set[str]] = field(default_factory=dict)
    pins: list[tuple[Location | None, str, str]] = field(default_factory=list)  # Where, what and why.


@dataclass
class Plan:
    portable: bool = False  # For a `Program`: no outside object is at hand when it runs.
    pinned: set[InputKey] = field(default_factory=set)
    pins: list[tuple[Location | None, str, str]] = field(default_factory=list)
    varying: set[str] = field(default_factory=set)  # Outside numbers that keep changing, and so are inputs.
    state: dict[Slot, tuple[Any, Shape]] = field(default_factory=dict)  # Written outside slots, with their owners.
    static_lists: bool = False  # List arguments have the example's length.
    unroll: bool = False  # Every loop with a known count is unrolled.
    open_tuples: bool = False  # A tuple that is added to in a graph loop has a run-time length.
    tracks_gradients: bool = False
