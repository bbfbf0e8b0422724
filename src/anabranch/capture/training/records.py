"""What an attempt at a capture knows of leaves and backward passes, and what it tells the caller of them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anabranch.capture.interpreter.heap import Slot
from anabranch.capture.interpreter.values import Entity
from anabranch.ir import Location, Node, Value
from anabranch.ir.interface.patterns import Pattern


class Variable(Entity):
    """A leaf that the program made, with the fields "grad" and "requires_grad"."""

    tensor: Value
    is_parameter = False
    has_gradient = False  # Whether some path has given it one.


class Backward(NamedTuple):
    """One call of `backward()`, as it looked while the loops around it were open."""

    frees: bool
    asked: set[Value]  # The sources whose gradients it accumulates.
    certain: set[Value]  # Those of them that it takes every path to reach.
    visible: set[Value]  # The sources that it would have asked for, had it reached them.
    known: set[Value]  # All the sources that there were.


class Read(NamedTuple):
    owner: Any
    key: Any
    value: Any


@dataclass(eq=False)
class Applied:
    """One `Function.apply`, or another call, that a backward pass may yet go through, with what that pass reads."""

    node: Node
    reads: list[Read]
    tensors: set[Value]  # Storages, other than those of `saved_tensors`.
    call: str = ""  # The name of the function, if this is no `Function.apply`.


@dataclass
class Records:
    variables: dict[Value, Variable] = field(default_factory=dict)  # Under each name that a leaf has had.
    switches: dict[Value, Slot] = field(default_factory=dict)  # The `requires_grad` of leaves that are ever frozen.
    backward: dict[Node, Backward] = field(default_factory=dict)
    freed: set[Node] = field(default_factory=set)  # Those that a backward pass has gone through for the last time.
    applied: list[Applied] = field(default_factory=list)


class LateRead(NamedTuple):
    """An outside slot that must not change between the call and its backward pass."""

    owner: int  # Its position among the outside objects that the guards give.
    key: Any
    location: Location | None


class Spent(NamedTuple):
    """A result whose history a backward pass inside the call has used up."""

    places: list[int]
    flag: int | None  # The result that says whether it requires grad, if only a run can tell.


class Returned(NamedTuple):
    """A result that is a leaf."""

    places: list[int]
    attributes: Pattern  # Its `requires_grad` and its `grad`.
    is_parameter: bool


@dataclass(frozen=True)
class Ending:
    is_off_tape: bool  # Whether no backward pass outside can go through the call.
    spent: list[Spent]
    leaves: list[Returned]
