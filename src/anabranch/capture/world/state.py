"""What a capture tells its caller of each outside slot that the program writes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from anabranch.capture.flow.abstract import AbstractValue
from anabranch.capture.plan import Appended
from anabranch.ir import Value
from anabranch.ir.interface.patterns import Pattern


@dataclass
class Held:
    """An object that an earlier call made and put in the state. The graph takes it by value, and changes a stand-in."""

    stand_in: Any
    path: tuple[tuple[str, Any], ...]  # From the slot's first value, as in `Update`.
    condition: Any  # Whether that value has the form in which there is such an object.
    is_there: Pattern | None = None  # The same, over the results.
    identity: int = 0
    contents: Pattern | None = None  # What it has at the end, if the program changes it.


@dataclass
class State:
    owner: Any
    key: Any
    shape: AbstractValue
    results: range  # Its leaves, and then those of the next three that it has.
    kept: int | None  # The result that says whether the slot still has the object that an earlier call put there.
    assigned: int | None  # The result that says whether it was assigned, since the last call of Python.
    order: int | None  # For a new key of a dict, the result that ranks it among the others.
    pattern: Pattern
    is_read: bool
    final: Pattern | None = None  # Its last value, if that shares objects with the result or with other state.
    initial: Pattern | None = None  # Its first value, over the inputs.
    inputs: list[Value] | None = None
    first: Any = None
    held: list[Held] = field(default_factory=list)

    @property
    def target(self) -> Any:
        """The real object that changes."""
        return self.owner.target if type(self.owner) is Appended else self.owner
