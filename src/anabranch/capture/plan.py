"""What one attempt at a capture has learnt for the next, and what the user is told of it."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from anabranch.capture.flow.abstract import AbstractValue
from anabranch.capture.interpreter.heap import Slot
from anabranch.ir import Location

InputKey = tuple[str, int | None]  # The label of an input, and an axis if it is a tensor.
Site = tuple[str, int] | None  # A file and a line.
GRADIENT_CHANGED = "has appeared or gone"  # The problem of a guard that `Plan.fixes_gradients` causes.


def site_of(location: Location | None) -> Site:
    return (location.file, location.line) if location else None


class NumPy(enum.Enum):
    """Which NumPy values the graph holds."""

    CONSTANTS = "constants"  # Only what tensors give. The numbers that NumPy is given are pinned.
    MIXED = "mixed"  # Arguments, and what is computed from run-time values.
    VALUES = "values"  # Every array, so that any may be written or returned.
    INTEGERS = "integers"  # NumPy's ints too, which are otherwise left as constants for axes and sizes.

    @property
    def holds_all_arrays(self) -> bool:
        return self in (NumPy.VALUES, NumPy.INTEGERS)


class Appended(list[Any]):
    """Stands for the items that a call adds to an outside list or deque, whose other items it never looks at."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.sites: set[Site] = set()


@dataclass
class Pooling:
    keys: list[Any]  # Of the fields that the objects have.
    is_early: bool = False  # They enter the pool before their `__init__` runs, which gives them away.


@dataclass
class Report:
    # For each `if`, `while` and `for`: "graph", "static" (decided at capture time) or "unrolled".
    decisions: dict[Location, set[str]] = field(default_factory=dict)
    pins: list[tuple[Location | None, str, str]] = field(default_factory=list)  # Where, what and why.
    shows_bars: bool = False
    interrupt_handlers: set[Location] = field(default_factory=set)  # Each `try` around a loop that Ctrl-C would enter.


@dataclass
class Plan:
    portable: bool = False  # For a `Program`: no outside object is at hand when it runs.
    pinned: set[InputKey] = field(default_factory=set)
    pins: list[tuple[Location | None, str, str]] = field(default_factory=list)
    # The first of both. No pinned value has led to those, so a capture for other values would come to them too.
    first_pins: tuple[frozenset[InputKey], tuple[Any, ...]] = (frozenset(), ())
    bounds: dict[InputKey, range] = field(default_factory=dict)  # Of those for which a pin would be too strict.
    allows_bounds: bool = True
    varying: set[str] = field(default_factory=set)  # Outside values that keep changing, and so are inputs.
    state: dict[Slot, tuple[Any, AbstractValue]] = field(
        default_factory=dict
    )  # Written outside slots, with their owners.
    # The slots whose object a call replaces by its like, each with all objects in the example's.
    taken_by_value: dict[Slot, list[Any]] = field(default_factory=dict)
    known_by_name: set[Slot] = field(default_factory=set)  # Those where one of the objects has another name.
    restored: set[Slot] = field(default_factory=set)  # Those that hold an object of the call's only for a while.
    has_stale_state: bool = False
    # What the program does to outside slots without reading them, and the lines at which that has proved untrue.
    unread: dict[Slot, Site] = field(default_factory=dict)
    appended: dict[int, Appended] = field(default_factory=dict)  # By the id of the list.
    reading_sites: set[Site] = field(default_factory=set)
    memos: dict[Any, Any] = field(default_factory=dict)  # In a `Program`, these stand for entries of `lru_cache`s.
    unfilled: str = ""  # A cached function that the graph calls, since its cache lacks the entry.
    locks_at: Site | None = None  # Where a library takes a lock, which it often does only to set something up once.
    on_trial: tuple[Any, ...] = ()  # The cached functions that are being captured only to see what they do.
    static_lists: bool = False  # List arguments have the example's length.
    unroll: bool = False  # Every loop with a known count is unrolled.
    row_sites: set[Site] = field(default_factory=set)  # Where lists are made that a run-time position picks among.
    open_tuples: set[Site] = field(default_factory=set)  # Where adding tuples gives one of run-time length.
    allows_open_tuples: bool = True
    fixes_results: bool = False  # The strings and the lengths of lists that `ab.eager` functions return are constants.
    spells_strings: bool = False  # A string that is joined in a graph loop is a list of code points.
    tables: set[tuple[Site, type]] = field(default_factory=set)  # Where dicts and sets of run-time keys are made.
    allows_tables: bool = True
    missed_resizes: set[Site] = field(default_factory=set)  # Where the first guess for `resize_` or `.data =` failed.
    logs_in_python: bool = False
    sets_data: bool = False  # Whether `overwrites_data` could matter.
    overwrites_data: bool = False  # `.data =` writes into an outside tensor whose memory nothing else uses.
    shared_data: str = ""  # The label of a tensor for which that was not possible.
    defers: bool = False  # A library's branch that calls what no graph can is refused only by a run that takes it.
    numbered: set[str] = field(default_factory=set)  # The names of the classes whose objects have serial numbers.
    pooled: dict[Hashable, Pooling] = field(default_factory=dict)  # By the origin of the objects.
    allows_pools: bool = True
    printed_marks: list[tuple[str, str]] = field(default_factory=list)  # See `printing.py`.
    regions: int = 0  # How many the attempts have entered so far.
    numpy: NumPy = NumPy.MIXED
    failed_numpy: set[NumPy] = field(default_factory=set)
    tracks_gradients: bool = False
    # What the backward pass of each of these calls reads, and the program changes before that pass.
    stale_calls: dict[tuple[Site, str], str] = field(default_factory=dict)
    doubts_backward: bool = False  # In a loop, only a run can tell which leaves `backward()` reaches.
    # A graph that serves only calls in which these are as in the example is faster, but it may take more captures.
    fixes_gradients: bool = False  # Whether a tensor has a `.grad`.
    fixes_optimiser_state: bool = False  # Whether a dict has an entry for a tensor yet.

    def makes_rows_at(self, location: Location | None) -> bool:
        return bool(self.row_sites) and site_of(location) in self.row_sites
