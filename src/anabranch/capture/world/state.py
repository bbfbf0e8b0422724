"""What a capture tells its caller of each outside slot that the program writes."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from anabranch.capture.flow.abstract import AbstractValue
from anabranch.ir import Value
from anabranch.ir.interface import slots


@dataclass
class Held(slots.Held):
    """An object that an earlier call made and put in the state. Capture changes a stand-in for it."""

    stand_in: Any
    condition: Any  # `is_there`, as a value of the graph.


@dataclass
class State(slots.Write):
    owner: Any
    shape: AbstractValue
    _: KW_ONLY
    results: range  # Its leaves, and then `kept`, `assigned` and `order`, as far as it has those.
    inputs: list[Value] | None = None
    first: Any = None
    held: list[Held] = field(default_factory=list)

    @property
    def target(self) -> Any:
        """The real object that changes."""
        return self.owner.target if self.appends else self.owner
