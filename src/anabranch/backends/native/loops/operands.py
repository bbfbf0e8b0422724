"""What statements take and fill besides numbers. The class of an operand says what is done to its buffer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from anabranch.backends.native.loops import affine, expressions
from anabranch.backends.native.loops.affine import Poly, Size
from anabranch.backends.native.loops.buffers import Buffer
from anabranch.backends.native.loops.expressions import Expr, Role, Var
from anabranch.ir import Type


@dataclass(frozen=True)
class OnBuffer:
    buffer: Buffer


@dataclass(frozen=True)
class Pointer(OnBuffer):
    """The address of an element."""

    offset: Size = 0


class Contents(OnBuffer):
    """The address at which the contents of its block begin."""


class Borrow(OnBuffer):
    """Its block, without a count."""


class Take(OnBuffer):
    """A count of its block: the slot's own if nothing needs the buffer afterwards, and else a new one."""


class Slot(OnBuffer):
    """Its slot, in which a routine may put another block."""


class Data(OnBuffer):
    """Its data pointer, which the statement sets."""


@dataclass(frozen=True)
class Own(OnBuffer):
    """Its empty slot, which the statement fills. A routine finds there a count that was taken from `source`."""

    source: Buffer | None = None


@dataclass(frozen=True)
class Out:
    """A variable that a routine sets."""

    variable: Var


@dataclass(frozen=True)
class Words:
    """Values, as the words that a routine reads."""

    values: Sequence[Operand]


@dataclass(frozen=True)
class Results:
    """Room for the words that a routine gives, and where each goes."""

    places: Sequence[Place]


@dataclass(frozen=True)
class Record:
    """The address of one of the runtime's structures, or of a list of them. A field may be a dict or a list."""

    type_name: str
    fields: Mapping[str, Any] | Sequence[Any]


@dataclass(frozen=True)
class Signature:
    """The types of some words, for a routine that handles any."""

    types: Sequence[Type]
    sees_state: bool = False  # The host must be given the stored results before it runs the site.


@dataclass(frozen=True)
class Message:
    """Text with `{}` for each of the numbers."""

    text: str
    numbers: Sequence[Size] = ()


@dataclass(frozen=True)
class Option:
    """One of the runtime's named choices, such as an activation or a class of error."""

    name: str


@dataclass(frozen=True)
class RunState:
    """Something that belongs to the run: a "constant" by its number, the "generator", or the next "turn" of 0 and 1."""

    name: str
    number: int = 0


Place: TypeAlias = Var | Data | Own | None  # None drops the value.
Operand: TypeAlias = (  # None is the null pointer.
    Expr | int | Poly | OnBuffer | Out | Words | Results | Record | Signature | Message | Option | RunState | None
)
Symbol: TypeAlias = Var | Buffer


def as_place(place: Place) -> Operand:
    return Out(place) if isinstance(place, Var) else place


class Access:
    """What a statement reads and writes, apart from the statements inside it. All analyses begin with this."""

    def __init__(self, operands: Iterable[Operand], changed: Iterable[Buffer], allocates: Sequence[Buffer]) -> None:
        self.reads: dict[Symbol, None] = {}  # Variables, and the data pointers of buffers.
        self.sets: dict[Symbol, None] = dict.fromkeys(allocates)  # Likewise.
        self.changes = [buffer for buffer in changed if buffer not in allocates]  # Their elements or their blocks.
        self.fills = list(allocates)  # Their slots.
        self.takes: list[Buffer] = []
        self.borrows: list[Buffer] = []
        roots: list[Expr] = []
        self._add([*operands, *(buffer.size for buffer in allocates)], roots)
        for expr in expressions.walk(roots):
            for part in (expr, *affine.atoms(expr.address)):
                if isinstance(part, Var) and part.role is not Role.BUILT_IN:
                    self.reads[part] = None
            if expr.kind in ("length", "filled"):
                self.borrows.append(expr.detail)
            elif isinstance(expr.detail, Buffer):
                self.reads[expr.detail] = None
        self.writes: dict[Symbol, None] = dict.fromkeys([*self.sets, *self.changes, *self.fills])
        self.symbols: dict[Symbol, None] = dict.fromkeys([*self.reads, *self.writes, *self.takes, *self.borrows])

    def _add(self, operands: Iterable[Any], roots: list[Expr]) -> None:
        for operand in operands:
            match operand:
                case Expr():
                    roots.append(operand)
                case Poly():
                    roots += affine.atoms(operand)
                case Pointer(buffer, offset):
                    self.reads[buffer] = None
                    roots += affine.atoms(offset)
                case Out(symbol) | Data(symbol):
                    self.sets[symbol] = None
                case Own(buffer, source):
                    self.fills.append(buffer)
                    self.takes += [source] if source else []
                case Take(buffer):
                    self.takes.append(buffer)
                case Borrow(buffer) | Contents(buffer):
                    self.borrows.append(buffer)
                case Slot(buffer):
                    self.borrows.append(buffer)
                    self.changes.append(buffer)
                case Results(places):
                    self._add(map(as_place, places), roots)
                case Words(parts) | Message(_, parts):
                    self._add(parts, roots)
                case Record(_, fields):
                    self._add([fields], roots)
                case dict():
                    self._add(operand.values(), roots)
                case list() | tuple():
                    self._add(operand, roots)
