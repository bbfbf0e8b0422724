"""Appends steps to blocks: variables, checks, buffers, and the kernels that put recipes into memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from anabranch.backends.native import ctext, drafts, expressions, poly, tensors
from anabranch.backends.native.ctext import NAMES
from anabranch.backends.native.drafts import Build, Draft
from anabranch.backends.native.expressions import Axes, Expr
from anabranch.backends.native.hoisted import Hoisted
from anabranch.backends.native.kernels import Fold, Output
from anabranch.backends.native.poly import Size
from anabranch.backends.native.steps import Block, Buffer, Code, Kernel, Step
from anabranch.backends.native.tensors import Reader, Stored, Tensor, current
from anabranch.ir import DType, Location

KINDS: dict[type, str] = {
    IndexError: "AB_INDEX_ERROR",
    ZeroDivisionError: "AB_ZERO_DIVISION_ERROR",
    ValueError: "AB_VALUE_ERROR",
    RuntimeError: "AB_RUNTIME_ERROR",
}
_MOST_GUARDS = 8
_INLINE_NODES = 40


def checked_product(sizes: Sequence[Size]) -> str | int:
    """A product of sizes that stops at the largest int instead of wrapping around."""
    known = poly.product(size for size in sizes if isinstance(size, int))
    assert isinstance(known, int)
    result: str | int = min(known, 2**63 - 1)
    for size in sizes if known else ():
        if not isinstance(size, int):
            result = f"{size}" if result == 1 else f"ab_times({result}, {size})"
    return result


class Assembler:
    def __init__(self) -> None:
        self.types: dict[str, str] = {}  # The C type of each variable and data pointer.
        self.buffers: list[Buffer] = []
        self.blocks: list[Block] = []
        self.known: dict[Any, Any] = {}  # What has been computed or checked on every path to here.
        self.origins: dict[Buffer, set[Buffer]] = {}  # What each stored recipe was computed from.
        self.name = ""
        self.location: Location | None = None
        self.guards: frozenset[Step] = frozenset()
        self.hoisted = Hoisted(self)
        self._reduction_axes = itertools.count()

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        outer = self.known, self.guards, self.name, self.location
        self.known, self.guards = dict(self.known), frozenset()
        self.blocks.append(block)
        yield block
        self.blocks.pop().open = False
        self.known, self.guards, self.name, self.location = outer

    def add(self, step: Step) -> Step:
        step.name, step.guards = step.name or self.name, self.guards
        step.locations = tuple(dict.fromkeys([*([self.location] if self.location else []), *step.locations]))
        self.blocks[-1].steps.append(step)
        return step

    def code(self, *lines: str, **traits: Any) -> Step:
        return self.add(Code(list(lines), **traits))

    def depend_on(self, guards: frozenset[Step]) -> None:
        self.guards |= guards
        if len(self.guards) > _MOST_GUARDS:
            self.guards = frozenset([self.code()])

    def variable(self, ctype: str, letter: str = "v") -> str:
        name = f"${letter}{len(self.types)}"
        self.types[name] = ctype
        return name

    def let(self, ctype: str, text: str, letter: str = "v") -> str:
        """A variable that holds the value of some C without effects."""
        if (ctype, text) not in self.known:
            self.known[ctype, text] = name = self.variable(ctype, letter)
            self.code(f"{name} = {text};")
        return self.known[ctype, text]

    def integer(self, text: str) -> Size:
        return poly.variable(self.let("i64", text))

    def fail_if(self, condition: str, raising: str) -> None:
        if condition not in self.known:
            self.known[condition] = self.code(f"if (AB_RARE({condition})) {{ {raising}; goto fail; }}")
            self.guards = frozenset()
        self.guards |= {self.known[condition]}

    def require(self, condition: str, kind: type, message: str, *numbers: Size) -> None:
        """The message has `{}` for each of the numbers."""
        arguments = "".join(f", (long long){poly.text(number)}" for number in numbers)
        text = ctext.string(message.replace("{}", "%lld"))
        self.fail_if(f"!({condition})", f"ab_raise(cx, {KINDS[kind]}, {text}{arguments})")

    def is_natural(self, size: Size) -> bool:
        """Whether it is certainly not negative."""
        least = poly.least(size, self.known.get("spans", {}))
        return least >= 0 if isinstance(least, int) else any(("natural", x) in self.known for x in (size, least))

    def hope(self, *sizes: Size) -> str:
        """The start of a condition, which makes it true where the loop has found that none of these is negative."""
        hopes = self.known.get("hopes")
        return f"{hopes.flag} || " if hopes and hopes.add(*sizes) else ""

    def wrapped(self, position: Size, length: Size) -> Size:
        """A position that may count from the end."""
        if isinstance(position, int):
            return position + length if position < 0 else position
        if self.is_natural(position):
            return position
        hope = self.hope(position)
        name = self.let("i64", f"{hope}{position} >= 0 ? {position} : {position} + {poly.text(length)}")
        if hope:
            self.known["hopes"].spans[name] = position, position
        return poly.variable(name)

    def require_inside(self, place: Size, length: Size, kind: type, message: str, *numbers: Size) -> None:
        if not (self.is_natural(place) and self.is_natural(length - 1 - place)):
            inside = f"(uint64_t){poly.text(place)} < {poly.text(length)}"
            self.require(self.hope(place, length - 1 - place) + inside, kind, message, *numbers)

    def require_equal(self, a: Size, b: Size, message: str) -> None:
        if a != b:
            self.require(f"{poly.text(a)} == {poly.text(b)}", RuntimeError, message, a, b)

    def buffer(self, dtype: DType | None, owned: bool = True) -> Buffer:
        made = Buffer(len(self.buffers), owned, self.blocks[-1])
        self.buffers.append(made)
        if dtype:
            self.types[made.data] = f"{NAMES[dtype]} *"
        return made

    def empty(self, dtype: DType, shape: Sequence[Size]) -> Stored:
        """A new tensor, for the step that lists its buffer in `allocates`."""
        made = self.buffer(dtype)
        made.size = checked_product([dtype.itemsize, *shape])
        return Stored.dense(dtype, shape, made)

    def reduction_axes(self, sizes: Sequence[Size]) -> Axes:
        return tuple((f"r{next(self._reduction_axes)}", size) for size in sizes)

    def launch(self, shape: Sequence[Size], build: Build, **traits: Any) -> None:
        """Run the outputs that `build` gives for each index of a shape."""
        self.add_draft(self._draft(shape, build), **traits)

    def _draft(self, shape: Sequence[Size], build: Build) -> Draft:
        while wasteful := (draft := Draft(shape, build, Reader())).misplaced():
            self.stored(wasteful)
        turned = {x: other for x in draft.reader.loaded if (other := self.hoisted.turned(x))}
        other_way = Draft(shape, build, Reader(turned)) if turned else None
        return other_way if other_way and other_way.beats(draft) else draft

    def add_draft(self, draft: Draft, **traits: Any) -> None:
        nodes, reader = draft.nodes, draft.reader
        for x, other in reader.instead.items():
            self.hoisted.fill(x, other)
        if not draft.axes and len(nodes) < _INLINE_NODES and not any(node.kind == "reduce" for node in nodes):
            return self._inline(draft.outputs, traits)
        self.add_kernel(draft, **traits)

    def add_kernel(self, draft: Draft, **traits: Any) -> None:
        places = tuple(dict.fromkeys(place for lazy, _ in draft.reader.known for place in lazy.locations))
        self.add(Kernel(draft.axes, draft.outputs, locations=places, **traits))

    def _inline(self, outputs: list[Output], traits: dict[str, Any]) -> None:
        lines = []
        for out in outputs:
            value = self.element(out.value)
            if isinstance(out, Fold):
                lines.append(f"{out.variable} = {value};")
                continue
            place, dtype = f"{out.pointer}[{self._address(out.address)}]", out.value.dtype
            if out.combine != "set":
                value = ctext.scalar(expressions.combination(out.combine, dtype), dtype, dtype, [value, place])
            lines.append(f"{place} = {value};")
        self.code(*lines, **traits)

    def _address(self, address: Size) -> str:
        places = {
            place: expressions.scalar(self.element(place), DType.int64) for place in expressions.indirect(address)
        }
        return poly.text(expressions.substitute_address(address, places))

    def element(self, expr: Expr) -> str:
        """Compute an expression without loop variables in control code."""
        if expr.kind == "const":
            return ctext.literal(expr.detail, expr.dtype)
        if expr.kind in ("scalar", "index"):
            return expr.detail or self._address(expr.address)
        if expr not in self.known:
            if expr.kind == "load":
                text = f"{expr.detail}[{self._address(expr.address)}]"
            else:
                operands = [self.element(operand) for operand in expr.operands]
                text = ctext.scalar(expr.kind, expr.dtype, expr.operands[-1].dtype, operands)
            self.known[expr] = self.let(NAMES[expr.dtype], text)
        return self.known[expr]

    def single(self, x: Tensor) -> Expr:
        """The only element of a tensor, as a constant or a variable."""
        if current(x).cost >= tensors.REDUCTION:
            return self.fold(x, "set")[0]
        expr = Reader()(x, [0] * len(x.shape))
        if expr.kind in ("const", "scalar") or (expr.kind == "index" and not expressions.indirect(expr.address)):
            return expr
        return expressions.scalar(self._named(expr), expr.dtype)

    def _named(self, expr: Expr) -> str:
        text = self.element(expr)
        return text if text in self.types else self.let(NAMES[expr.dtype], text)

    def fold(self, x: Tensor, *functions: str) -> list[Expr]:
        """Reduce all elements, in several ways at once."""
        names = {self.variable(NAMES[x.dtype]): fn for fn in functions}
        self.launch(x.shape, lambda read, at: [Fold(name, fn, read(x, at)) for name, fn in names.items()])
        return [expressions.scalar(name, x.dtype) for name in names]

    def copies(self, *sources: Tensor) -> list[Stored]:
        """New dense tensors with the elements of tensors of one shape, from one kernel."""
        made = [self.empty(x.dtype, x.shape) for x in sources]
        if 0 in made[0].shape:
            self.code(allocates=[to.buffer for to in made])
        else:
            self.launch(made[0].shape, drafts.storing(made, sources), allocates=[to.buffer for to in made])
        return made

    def write(self, target: Tensor, value: Tensor, combine: str = "set", remember: bool = True) -> None:
        """Put `value` into a view of the same shape. With `remember`, nothing may change that afterwards."""
        assert isinstance(target, Stored)
        if 0 not in target.shape:
            self.launch(target.shape, drafts.storing([target], [value], combine), changes=[target.buffer.data])
        is_single = poly.product(target.shape) == 1 and current(value).cost < tensors.REDUCTION
        if remember and is_single and combine == "set":
            name = self.known[Reader()(target, [0] * len(target.shape))] = self._named(self.single(value))
            self.known["last written", target.buffer] = target.offset, name

    def stored(self, x: Tensor, by_rows: bool = False) -> Stored:
        """The tensor in memory, with any strides."""
        x = current(x)
        if isinstance(x, Stored):
            return x
        origins = {part.buffer for part in tensors.parts(x) if isinstance(part, Stored)}
        axis = None if by_rows else drafts.long_axis(x.shape)
        x.copy = self.copies(x)[0] if axis is None or poly.product(x.shape[axis + 1 :]) == 1 else self._either(x, axis)
        self.origins[x.copy.buffer] = origins
        return x.copy

    def _either(self, x: Tensor, axis: int) -> Stored:
        """A copy of short rows, by columns if that is clearly quicker to make."""
        strides, count = drafts.by_columns(x.shape, axis)
        rows = self.empty(x.dtype, x.shape)
        columns = Stored(x.dtype, x.shape, self.empty(x.dtype, [count]).buffer, strides)
        plain, other = (self._draft(x.shape, drafts.storing([to], [x])) for to in (rows, columns))
        draft, made = (other, columns) if other.beats(plain) else (plain, rows)
        self.add_draft(draft, allocates=[made.buffer])
        return made

    def dense(self, x: Tensor) -> Stored:
        x = self.stored(x, by_rows=True)
        if not x.is_dense and x not in self.known:
            (self.known[x],) = self.copies(x)
        return self.known.get(x, x)

    def at_most(self, x: Tensor, cost: int) -> Tensor:
        """The tensor, put into memory if reading it costs more."""
        return self.stored(x) if current(x).cost > cost else current(x)

    def shared(self, x: Tensor) -> Stored:
        """A dense tensor that may be kept: one that does not hold on to much more memory than its own."""
        x = self.dense(x)
        if x.whole or not x.buffer.owned:
            return x
        part, size = self.buffer(x.dtype), checked_product([x.dtype.itemsize, *x.shape])
        detach = f"if (!({part.data} = ab_detach(cx, &{part.slot}, {x.pointer}, {size}))) goto fail;"
        self.code(f"{part.slot} = {x.buffer.taken};", detach, makes=[part])
        return Stored.dense(x.dtype, x.shape, part)
