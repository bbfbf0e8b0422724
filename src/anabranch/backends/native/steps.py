"""The form between the graph and C: blocks of steps, most of which are already lines of C.

Those lines name things by tokens, which is how later stages see what a step touches:

    $v1, $w1   a variable; the second kind is 0 where an axis broadcasts, else 1
    $d1        the data pointer of buffer 1
    $o1        the slot that holds its block
    $t1        a count of that block, which the step takes over: moved out of the slot if nothing needs it later
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from anabranch.backends.native.expressions import Axes, walk
from anabranch.backends.native.kernels import Output, Store, roots
from anabranch.ir import Location

TOKEN = re.compile(r"\$[vwdot]\d+")
_HANDOVER = re.compile(r"(?=\$o\d+ = \$v|\$[ov]\d+ = \$t)(\S+) = (\$\w+)[;,]")


@dataclass(eq=False)
class Buffer:
    """The memory of a tensor, or a list."""

    number: int
    owned: bool  # Whether it has a slot. If not, it is an input, a constant, or on the stack.
    block: Block  # Where it comes to be.
    size: str | int | None = None  # In bytes, if a step allocates it.
    stack: bool = False
    constant: object = None  # The array, if it is one of the module's.
    home: int | None = None  # The buffer whose slot it uses, if not its own.

    @property
    def data(self) -> str:
        return f"$d{self.number}"

    @property
    def slot(self) -> str:
        return f"$o{self.number}"

    @property
    def taken(self) -> str:
        return f"$t{self.number}"


@dataclass(eq=False, kw_only=True)
class Step:
    name: str = ""
    locations: tuple[Location, ...] = ()
    allocates: list[Buffer] = field(default_factory=list)  # Before anything else that it does.
    makes: list[Buffer] = field(default_factory=list)  # Others whose empty slot it fills.
    changes: list[str] = field(default_factory=list)  # Tokens of what it writes, though an earlier step made it.
    guards: frozenset[Step] = frozenset()  # Earlier checks, without which it would not be safe.
    cost: float = 1.0  # Nanoseconds of one core.
    shares: bool = False  # Whether it spreads its own work over the thread pool.
    timed: bool = False
    effect: bool = False
    pinned: bool = False  # It is never part of a task.
    moved: set[int] = field(default_factory=set)  # The buffers whose count it moves, as liveness finds them.
    beside: frozenset[int] = frozenset()  # If it makes a buffer: all that are in use meanwhile, likewise.

    def texts(self) -> Iterator[str]:
        """Its own C, without that of its blocks."""
        return (str(buffer.size) for buffer in self.allocates)

    @property
    def blocks(self) -> list[Block]:
        return []

    def walk(self) -> Iterator[Step]:
        yield self
        for block in self.blocks:
            yield from block.walk()

    def handovers(self) -> list[tuple[str, str]]:
        """Where a line begins by putting a count into a slot, or into a variable on the way there: from, to."""
        return [(found[2], found[1]) for text in self.texts() if (found := _HANDOVER.match(text))]

    def tokens(self) -> list[str]:
        found = [token for text in self.texts() for token in TOKEN.findall(text)]
        return [*found, *(buffer.data for buffer in self.allocates)]


@dataclass(eq=False)
class Block:
    steps: list[Step] = field(default_factory=list)
    open: bool = True  # While it is being lowered, what it has computed can be used.
    repeats: bool = False

    def walk(self) -> Iterator[Step]:
        for step in self.steps:
            yield from step.walk()


@dataclass(eq=False)
class Code(Step):
    """Lines of C. They fail with `goto fail`."""

    lines: list[str]

    def texts(self) -> Iterator[str]:
        yield from super().texts()
        yield from self.lines


@dataclass(eq=False)
class Claim(Code):
    """Takes over a block, and then copies it if it has other owners. Where it cannot have, `granted` does instead."""

    granted: str


@dataclass(eq=False)
class Kernel(Step):
    """Loops that may still be fused with others. They become `Code` afterwards."""

    axes: Axes
    outputs: list[Output]
    alone: bool = False  # It is too short for threads, though only the run knows its sizes.

    def texts(self) -> Iterator[str]:
        yield from super().texts()
        yield self._text

    @functools.cached_property
    def _text(self) -> str:
        parts: list[object] = [self.axes]
        parts += [(out.pointer, out.address) if isinstance(out, Store) else out.variable for out in self.outputs]
        return repr(parts + [(node.detail, node.address) for node in walk(roots(self.outputs))])


@dataclass(eq=False)
class Nested(Step):
    """An "if" or a "loop" on the variable `subject`, or a "probe" that sets it."""

    kind: str
    subject: str
    bodies: list[Block]
    trips: int | None = None  # The most that a loop can make.
    flag: str | None = None  # Of the loop's `Hopes`.

    def texts(self) -> Iterator[str]:
        yield from filter(None, [self.subject, self.flag])

    @property
    def blocks(self) -> list[Block]:
        return self.bodies


def buffer_number(token: str) -> int | None:
    return int(token[2:]) if token[1] in "dot" else None
