"""Appends statements to blocks: variables, checks, buffers, and the kernels that put lazy tensors into memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Buffer, Expr, Size, Var, affine, apply, expressions, routines
from anabranch.backends.native.lower import layout, tensors
from anabranch.backends.native.lower.invariant_copies import InvariantCopies
from anabranch.backends.native.lower.layout import Build, Candidate
from anabranch.backends.native.lower.tensors import Reader, Scope, Stored, Tensor, current
from anabranch.ir import DType, Location

_ERRORS: dict[type, loops.Option] = {
    IndexError: loops.Option("index_error"),
    ZeroDivisionError: loops.Option("zero_division_error"),
    ValueError: loops.Option("value_error"),
    RuntimeError: loops.Option("runtime_error"),
}
_INLINE_NODES = 40


class Builder:
    def __init__(self, program: loops.Program) -> None:
        self.program, self.target, self.variable = program, program.target, program.variable
        self.scopes: list[Scope] = []
        self.scope_of: dict[Buffer, Scope] = {}  # Where each comes to be.
        self.known: dict[Any, Any] = {}  # What has been computed or checked on every path to here.
        self.ranges = loops.Ranges()
        self.origins: dict[Buffer, set[Buffer]] = {}  # What each stored lazy tensor was computed from.
        # New statements get these.
        self.name = ""
        self.location: Location | None = None
        self.after: frozenset[loops.Statement] = frozenset()
        self.invariants = InvariantCopies(self)
        self._reduction_axes = itertools.count()

    @contextmanager
    def inside(self, repeats: bool = False) -> Iterator[list[loops.Statement]]:
        """Gives a new block, which takes the statements meanwhile."""
        outer = self.known, self.ranges, self.after, self.name, self.location
        self.known, self.ranges, self.after = dict(self.known), self.ranges.inside(), frozenset()
        self.scopes.append(Scope(repeats))
        yield self.scopes[-1].block
        self.scopes.pop().is_open = False
        self.known, self.ranges, self.after, self.name, self.location = outer

    def add(self, statement: loops.Statement) -> loops.Statement:
        statement.name, statement.after = self.name, self.after
        if self.location:
            statement.locations = tuple(dict.fromkeys([self.location, *statement.locations]))
        self.scopes[-1].block.append(statement)
        return statement

    def depend_on(self, checks: frozenset[loops.Statement]) -> None:
        self.after |= checks
        if len(self.after) > loops.Barrier.MOST_CHECKS:
            self.after = frozenset([self.add(loops.Barrier())])

    def let(self, value: Expr, role: loops.Role = loops.Role.PLAIN) -> Var:
        if value not in self.known:
            self.known[value] = self.variable(value.dtype, role, expressions.hint(value))
            self.add(loops.Let(self.known[value], value))
        return self.known[value]

    def element(self, expr: Expr) -> Expr:
        """Compute an expression without axes in control code. Gives a constant, a variable or a polynomial of them."""
        if expr.kind in ("const", "var"):
            return expr
        if expr not in self.known:
            operands, address = [self.element(operand) for operand in expr.operands], self._address(expr.address)
            if expr.kind == "index":
                return expressions.from_size(address)
            self.known[expr] = self.let(Expr(expr.kind, expr.dtype, operands, expr.detail, address))
        return self.known[expr]

    def _address(self, address: Size) -> Size:
        return expressions.substitute_size(address, {x: self.element(x) for x in expressions.indirect(address)})

    def integer(self, value: Expr) -> Size:
        return expressions.as_size(self.element(value))

    def check(self, condition: Expr, error: loops.Routine, *arguments: loops.Operand) -> None:
        if ("checked", condition) not in self.known:
            self.known["checked", condition] = self.add(loops.Check(condition, error, arguments))
            self.after = frozenset()
        self.after |= {self.known["checked", condition]}

    def require(self, condition: Expr, kind: type, message: str, *numbers: Size) -> None:
        """The message has `{}` for each of the numbers."""
        self.check(condition, routines.RAISE, _ERRORS[kind], loops.Message(message, numbers))

    def require_equal(self, a: Size, b: Size, message: str) -> None:
        if a != b:
            self.require(apply("eq", a, b), RuntimeError, message, a, b)

    def assume_natural(self, size: Size) -> None:
        if not self.ranges.is_natural(size) and not isinstance(size, int):
            self.ranges.naturals.add(size)
            self.add(loops.Assume(expressions.natural(size)))

    def wrapped(self, position: Size, length: Size) -> Size:
        """A position that may count from the end. It stays a polynomial if it can, so that addresses compare."""
        if isinstance(position, int):
            return position + length if position < 0 else position
        return position if self.ranges.is_natural(position) else self.integer(apply("wrap", position, length))

    def buffer(self, storage: DType | None, owned: bool = True) -> Buffer:
        made = self.program.buffer(storage, owned)
        self.scope_of[made] = self.scopes[-1]
        return made

    def empty(self, dtype: DType, shape: Sequence[Size]) -> Stored:
        """A new tensor, for the statement that lists its buffer in `allocates`."""
        made = Stored.dense(dtype, shape, self.buffer(dtype))
        made.buffer.size = made.bytes
        return made

    def taken_over(self, x: Stored, routine: loops.Routine, *arguments: loops.Operand) -> Buffer:
        """The buffer that a routine makes of a tensor's block. It is the same memory if the routine can reuse that."""
        made = self.buffer(x.dtype)
        self.add(loops.Call(routine, [loops.Own(made, x.buffer), x.pointer, *arguments], loops.Data(made)))
        return made

    def reduction_axes(self, sizes: Sequence[Size]) -> loops.Axes:
        return tuple((expressions.axis(f"r{next(self._reduction_axes)}"), size) for size in sizes)

    def launch(self, shape: Sequence[Size], build: Build, allocates: Sequence[Buffer] = ()) -> None:
        """Run the outputs that `build` gives for each index of a shape."""
        self.add_candidate(self._best_candidate(shape, build), allocates)

    def _best_candidate(self, shape: Sequence[Size], build: Build) -> Candidate:
        while repeated := (plain := Candidate(shape, build, Reader())).recomputed():
            self.stored(repeated)
        copies = {x: copy for x in plain.reader.loaded if (copy := self.invariants.transposed(x))}
        other = Candidate(shape, build, Reader(copies)) if copies else None
        return other if other and other.beats(plain, self.target) else plain

    def add_candidate(self, chosen: Candidate, allocates: Sequence[Buffer] = ()) -> None:
        for x, copy in chosen.reader.instead.items():
            self.invariants.fill(x, copy)
        if chosen.axes or len(chosen.nodes) >= _INLINE_NODES or any(node.kind == "reduce" for node in chosen.nodes):
            self.add(loops.Kernel(chosen.axes, chosen.outputs, locations=chosen.locations, allocates=allocates))
            return
        statements = [self._in_control_code(out) for out in chosen.outputs]
        for statement in [loops.Alloc(allocates=allocates), *statements] if allocates else statements:
            self.add(statement)

    def _in_control_code(self, out: loops.Output) -> loops.Statement:
        value = self.element(out.value)
        if isinstance(out, loops.Fold):
            return loops.Let(out.total, value)
        address = self._address(out.address)
        if out.combine != "set":
            old = expressions.load(out.buffer, address)
            value = expressions.operation(expressions.combination(out.combine, value.dtype), value, old)
        return loops.Store(out.buffer, address, value)

    def single(self, x: Tensor) -> Expr:
        """The only element of a tensor, as `element` gives it."""
        if current(x).cost >= tensors.REDUCTION:
            return self.fold(x, "set")[0]
        return self.element(Reader()(x, [0] * len(x.shape)))

    def fold(self, x: Tensor, *functions: str) -> list[Expr]:
        """Reduce all elements, in several ways at once."""
        totals = {self.variable(x.dtype): fn for fn in functions}
        self.launch(x.shape, lambda read, at: [loops.Fold(total, fn, read(x, at)) for total, fn in totals.items()])
        return list(totals)

    def copies(self, *sources: Tensor) -> list[Stored]:
        """New dense tensors with the elements of tensors of one shape, from one kernel."""
        made = [self.empty(x.dtype, x.shape) for x in sources]
        if 0 in made[0].shape:
            self.add(loops.Alloc(allocates=[to.buffer for to in made]))
        else:
            self.launch(made[0].shape, layout.storing(made, sources), [to.buffer for to in made])
        return made

    def write(self, target: Tensor, value: Tensor, combine: str = "set", remember: bool = True) -> None:
        """Put `value` into a view of the same shape. With `remember`, nothing may change that afterwards."""
        assert isinstance(target, Stored)
        if 0 not in target.shape:
            self.launch(target.shape, layout.storing([target], [value], combine))
        is_single = affine.product(target.shape) == 1 and current(value).cost < tensors.REDUCTION
        if remember and is_single and combine == "set":
            self.known[Reader()(target, [0] * len(target.shape))] = self.single(value)

    def stored(self, x: Tensor, by_rows: bool = False) -> Stored:
        """The tensor in memory, with any strides."""
        x = current(x)
        if isinstance(x, Stored):
            return x
        origins = {part.buffer for part in tensors.parts(x) if isinstance(part, Stored)}
        choices = () if by_rows else (layout.long_axis(x.shape), layout.inner_axis(x))
        axes = [axis for axis in choices if axis is not None and affine.product(x.shape[axis + 1 :]) != 1]
        if not by_rows and (order := layout.order_of_view(x)):
            (moved,) = self.copies(tensors.permuted(x, order))
            copy = tensors.permuted(moved, [order.index(axis) for axis in range(len(order))])
            assert isinstance(copy, Stored)
        else:
            copy = self._by_rows_or_columns(x, axes[0]) if axes else self.copies(x)[0]
        x.copy, self.origins[copy.buffer] = (copy, self.scopes[-1]), origins
        return copy

    def by_columns(self, shape: Sequence[Size], axis: int) -> tuple[tuple[Size, ...], list[Size]]:
        """Strides that put `axis` last, and the shape of the memory that they span.

        Columns begin an odd number of vectors apart: at a power of two they would push each other out of the cache.
        """
        lanes, count = self.target.lanes, shape[axis]
        if isinstance(count, int):
            vectors: Size = -(-count // lanes) | 1
        else:
            vectors = 2 * self.integer(apply("floordiv", count + lanes - 1, 2 * lanes)) + 1
        spanned = [*shape[:axis], *shape[axis + 1 :], vectors * lanes]
        *others, step = affine.dense_strides(spanned)
        strides = (*others[:axis], step, *others[axis:])
        return tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)), spanned

    def _by_rows_or_columns(self, x: Tensor, axis: int) -> Stored:
        """A copy, with `axis` innermost if that is clearly quicker to make."""
        strides, spanned = self.by_columns(x.shape, axis)
        rows = self.empty(x.dtype, x.shape)
        columns = Stored(x.dtype, x.shape, self.empty(x.dtype, spanned).buffer, strides)
        plain, other = (self._best_candidate(x.shape, layout.storing([to], [x])) for to in (rows, columns))
        chosen, made = (other, columns) if other.beats(plain, self.target) else (plain, rows)
        self.add_candidate(chosen, [made.buffer])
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
        return Stored.dense(x.dtype, x.shape, self.taken_over(x, routines.DETACH, x.bytes))

    def writable(self, x: Tensor) -> Stored:
        """Memory with the elements of a tensor that may be changed: its own, if nothing needs that any more."""
        x = current(x)
        if not (isinstance(x, Stored) and x.is_dense and x.buffer.owned):
            return self.copies(x)[0]
        return Stored.dense(x.dtype, x.shape, self.taken_over(x, routines.WRITABLE, x.bytes))
