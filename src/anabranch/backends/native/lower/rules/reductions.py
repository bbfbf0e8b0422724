"""Operations along axes. A reduction is lazy too, so that what comes before and after it joins its loops."""

from __future__ import annotations

import math
from collections.abc import Sequence

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Block, Expr, Size, Var, affine, apply, expressions, routines
from anabranch.backends.native.lower import tensors
from anabranch.backends.native.lower.context import Lowering, rule
from anabranch.backends.native.lower.rules.elementwise import element_type
from anabranch.backends.native.lower.tensors import Index, Lazy, Reader, Stored, Tensor
from anabranch.ir import DType, Node
from anabranch.ir.ops.movement import replaced
from anabranch.ir.ops.reductions import TIES

_SHORT_SUM = 4096  # Longer sums of float32, and those of unknown length, are added up in float64.
_LONGEST_SEARCH = 2**31 - 64  # Places are held in 32 bits.
_BLOCK = 16
_STABLE_INTEGERS = 2**15  # From this length on, PyTorch sorts a vector of integers by their digits.
WRITTEN_OUT = 4  # A reduction of so few elements needs no loop.


def _along(low: Lowering, x: Tensor, fn: str, axes: Sequence[int]) -> Lazy:
    nest = dict(zip(axes, low.reduction_axes([x.shape[axis] for axis in axes]), strict=True))

    def element(read: Reader, at: Index) -> Expr:
        rest = iter(at)
        index = [nest[axis][0].size if axis in nest else next(rest) for axis in range(len(x.shape))]
        return Expr("reduce", x.dtype, [read(x, index)], (fn, tuple(nest.values())))

    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in nest)
    return Lazy(x.dtype, shape, element, [x], tensors.REDUCTION)


def reduced(low: Lowering, x: Tensor, fn: str, axes: Sequence[int], keep: bool = False) -> Tensor:
    """Fold axes away, or with `keep` to size 1."""
    axes, count = sorted(axes), affine.product(x.shape[axis] for axis in axes)
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    made: Tensor
    if count == 0:
        made = tensors.filled(expressions.identity(fn, x.dtype), shape)
    elif isinstance(count, int) and count <= WRITTEN_OUT and x.cost * count < tensors.REDUCTION:
        made = _written_out(x, fn, axes, shape)
    elif _runs_across_memory(low, x, axes):
        made = _in_blocks(low, x, fn, axes)
    else:
        short = isinstance(count, int) and count <= _SHORT_SUM
        wide = tensors.cast(x, DType.float64) if fn == "sum" and x.dtype is DType.float32 and not short else x
        whole = affine.product(shape) == 1
        made = tensors.cast(
            tensors.filled(low.fold(wide, fn)[0], shape) if whole else _along(low, wide, fn, axes), x.dtype
        )
    for axis in axes if keep else ():
        made = tensors.unsqueezed(made, axis)
    return made


def without_storing(low: Lowering, x: Tensor, fn: str, axes: Sequence[int]) -> Tensor | None:
    """A reduction that puts nothing into memory, if the axes are short."""
    count, shape = affine.product(x.shape[axis] for axis in axes), [n for at, n in enumerate(x.shape) if at not in axes]
    if not isinstance(count, int) or not 0 < count <= _SHORT_SUM:
        return None
    return _written_out(x, fn, sorted(axes), tuple(shape)) if count <= WRITTEN_OUT else _along(low, x, fn, sorted(axes))


def _runs_across_memory(low: Lowering, x: Tensor, axes: Sequence[int]) -> bool:
    """Whether following one column at a time down a large tensor would miss the caches on every step."""
    total, axis = affine.expected(affine.product(x.shape)), axes[-1] if axes else 0
    if not axes or total < low.target.second_cache or x.cost >= tensors.REDUCTION:
        return False
    is_dense = isinstance(x, Stored) and x.strides[axis] == 1
    return not is_dense and affine.guess(x.shape[axis]) >= 4 * _BLOCK and affine.product(x.shape[axis + 1 :]) != 1


def _in_blocks(low: Lowering, x: Tensor, fn: str, axes: Sequence[int]) -> Tensor:
    """Reduce a few rows at a time, and then what that gives."""
    axis, count = axes[-1], x.shape[axes[-1]]
    blocks = count // _BLOCK if isinstance(count, int) else low.integer(apply("floordiv", count, _BLOCK))
    shape, rest = replaced(x.shape, axis, blocks, _BLOCK), count - blocks * _BLOCK
    whole = tensors.view(x, shape, lambda at: (*at[:axis], at[axis] * _BLOCK + at[axis + 1], *at[axis + 2 :]))
    made = reduced(low, low.stored(reduced(low, whole, fn, [axis + 1])), fn, axes)
    if rest == 0:
        return made
    last = tensors.view(x, replaced(x.shape, axis, rest), lambda at: replaced(at, axis, at[axis] + blocks * _BLOCK))
    return low.applied(expressions.COMBINATIONS[fn], made, reduced(low, last, fn, axes))


def _written_out(x: Tensor, fn: str, axes: Sequence[int], shape: Index) -> Lazy:
    places: list[dict[int, int]] = [{}]
    for axis in axes:
        places = [{**place, axis: at} for place in places for at in range(affine.guess(x.shape[axis]))]

    def element(read: Reader, at: Index) -> Expr:
        total = None
        for place in places:
            rest = iter(at)
            new = read(x, [place[axis] if axis in place else next(rest) for axis in range(len(x.shape))])
            total = new if total is None else apply(expressions.COMBINATIONS[fn], total, new)
        assert total is not None
        return total

    return Lazy(x.dtype, shape, element, [x], (x.cost + 1) * (len(places) - 1))


def _require_elements(low: Lowering, node: Node, x: Tensor, axes: Sequence[int]) -> None:
    for axis in axes if node.fallible else ():
        message = f"{node.attrs['fn']}(): Expected reduction dim {axis} to have non-zero size."
        low.require(apply("lt", 0, x.shape[axis]), IndexError, message)


@rule("reduce")
def _reduce(low: Lowering, node: Node, x: Tensor) -> Tensor:
    _require_elements(low, node, x, node.attrs["axes"])
    return reduced(low, x, node.attrs["fn"], node.attrs["axes"])


@rule("arg_reduce")
def _arg_reduce(low: Lowering, node: Node, x: Tensor) -> list[Tensor]:
    axis = node.attrs["axis"]
    _require_elements(low, node, x, [axis])
    if not isinstance(length := x.shape[axis], int) or length > _LONGEST_SEARCH:
        message = "native code cannot search an axis of {} elements"
        low.require(apply("le", length, _LONGEST_SEARCH), RuntimeError, message, length)
    best = _along(low, x, node.attrs["fn"], [axis])

    def position(read: Reader, at: Index) -> Expr:
        return expressions.position(best.element(read, at))

    both: list[Tensor] = [best, Lazy(DType.int64, best.shape, position, [x], tensors.REDUCTION)]
    if affine.product(best.shape) != 1:
        return [*low.copies(*both)] if all(map(low.uses.count, node.results)) else both
    found = {low.variable(one.dtype): one for one in both}
    low.launch(best.shape, lambda read, at: [loops.Fold(total, "set", read(one, at)) for total, one in found.items()])
    return [tensors.filled(total, best.shape) for total in found]


@rule("sum_to")
def _sum_to(low: Lowering, node: Node, x: Tensor, *shape: Size) -> Tensor:
    """An axis that may have been broadcast gets a partner to sum over, which has size 1 if it was not."""
    low.stretched(tensors.filled(expressions.const(0, x.dtype), low.shape(node, shape)), x.shape, node.fallible)
    partners: dict[int, Size] = {}
    for axis, (want, have) in enumerate(zip(shape, x.shape, strict=True)):
        if want != have and (want == 1 or not isinstance(want, int)):
            partners[axis] = have if want == 1 else low.integer(apply("where", apply("eq", want, 1), have, 1))
    rank = len(shape)

    def source(at: Index) -> list[Size]:
        extra = dict(zip(partners, at[rank:], strict=True))
        return [place + extra.get(axis, 0) for axis, place in enumerate(at[:rank])]

    split = tensors.view(x, (*shape, *partners.values()), source)
    return reduced(low, split, "sum", range(rank, rank + len(partners))) if partners else split


def _sum_of_powers(low: Lowering, x: Tensor, peak: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """`x` less its peak, and the sum of the exponentials of that."""
    shifted = low.applied("sub", x, peak)
    terms = low.applied("exp_term", shifted)
    return shifted, reduced(low, terms, "sum", [axis], True)


@rule("softmax")
def _softmax(low: Lowering, node: Node, x: Tensor) -> Tensor:
    axis, x = node.attrs["axis"], low.at_most(x, tensors.SLOW_OPERATION - 1)
    shifted, total = _sum_of_powers(low, x, reduced(low, x, "peak", [axis], True), axis)
    if node.attrs["log"]:
        return low.applied("sub", shifted, low.applied("log", total))
    share = tensors.mapped(x.dtype, lambda a: apply("div", 1, a), [total])
    return low.combined(
        x.dtype, lambda a, b: apply("mul", apply("exp", a), b), [shifted, share], tensors.SLOW_OPERATION
    )


def _finite_or_zero(x: Expr) -> Expr:
    return apply("where", apply("eq", apply("abs", x), math.inf), 0, x)


@rule("logsumexp")
def _logsumexp(low: Lowering, node: Node, x: Tensor) -> Tensor:
    axis, x = node.attrs["axis"], low.at_most(x, tensors.SLOW_OPERATION - 1)
    peak = tensors.mapped(x.dtype, _finite_or_zero, [reduced(low, x, "peak", [axis], True)])
    total = _sum_of_powers(low, x, peak, axis)[1]
    return low.combined(x.dtype, lambda a, b: apply("add", apply("log", a), b), [total, peak])


@rule("layer_norm")
def _layer_norm(low: Lowering, node: Node, x: Tensor, *affine: Tensor) -> Tensor:
    axis, x = len(x.shape) - 1, low.at_most(x, tensors.CHEAP + 2)
    for other in affine:
        low.require_equal(other.shape[0], x.shape[axis], "cannot normalise over {} elements an axis of {}")
    count = expressions.cast(expressions.from_size(x.shape[axis]), x.dtype)

    def mean(y: Tensor) -> Tensor:
        return tensors.mapped(x.dtype, lambda a: apply("div", a, count), [reduced(low, y, "sum", [axis], True)])

    # Summed from the row's first element, the mean of equal elements is exact.
    head = min(length, 1) if isinstance(length := x.shape[axis], int) else low.integer(apply("minimum", length, 1))
    first = reduced(low, tensors.view(x, (*x.shape[:axis], head), lambda at: at), "sum", [axis], True)
    centred = low.applied("sub", x, low.applied("add", first, mean(low.applied("sub", x, first))))
    spread = mean(tensors.mapped(x.dtype, lambda a: apply("mul", a, a), [centred]))
    scale = tensors.mapped(x.dtype, lambda a: apply("rsqrt", apply("add", a, node.attrs["eps"])), [spread])
    result: Tensor = low.applied("mul", centred, scale)
    for fn, other in zip(("mul", "add"), affine, strict=False):
        result = low.applied(fn, result, tensors.view(other, x.shape[axis:], lambda at: at))
    return result


def _around(shape: Index, axis: int) -> list[Size]:
    return [affine.product(shape[:axis]), shape[axis], affine.product(shape[axis + 1 :])]


def _scan_procedure(program: loops.Program, fn: str, dtype: DType, has_columns: bool) -> loops.Procedure:
    """Along the middle axis of a dense tensor, with a column in each lane. Floats are accumulated in float64."""
    source, result = program.parameter(0, dtype), program.parameter(1, dtype)
    fn, wide = ("sum", dtype) if fn == "rounded_sum" else (fn, DType.float64 if dtype.is_float else dtype)
    outer, length, inner = map(Var, ("outer", "length", "inner"))
    row, column, step = map(expressions.axis, ("row", "column", "step"))
    at = row.size * length.size + step.size
    at = at * inner.size + column.size if has_columns else at
    total, new = Var("total", wide), Var("t0", dtype)
    each: Block = [loops.Fold(total, fn, new), loops.Store(result, at, total)]
    if wide is not dtype:
        widened, narrowed = Var("t1", wide), Var("t2", dtype)
        each = [loops.Let(widened, expressions.cast(new, wide)), loops.Fold(total, fn, widened)]
        each += [loops.Let(narrowed, expressions.cast(total, dtype)), loops.Store(result, at, narrowed)]
    each.insert(0, loops.Let(new, expressions.load(source, at)))
    body: Block = [loops.Reduce([loops.Accumulator(fn, total)], [loops.For(step, 0, length.size, each)])]
    if has_columns:
        plan = loops.LoopPlan(inner.size, vectorise=True)
        body = [loops.For(column, 0, inner.size, body, plan)]
    jam = 1 if has_columns else 4
    rows = loops.For(row, loops.LOW.size, loops.HIGH.size, body, loops.LoopPlan(outer.size, jam=jam, narrow_jam=jam))
    split = loops.Split(outer.size, 4, expressions.from_size(outer.size * length.size * inner.size))
    return program.add(loops.Procedure([source, result, outer, length, inner], [rows], split=split))


@rule("scan")
def _scan(low: Lowering, node: Node, x: Tensor) -> Tensor:
    source, made, sizes = low.dense(x), low.empty(x.dtype, x.shape), _around(x.shape, node.attrs["axis"])
    procedure = _scan_procedure(low.program, node.attrs["fn"], x.dtype, sizes[-1] != 1)
    arguments: list[loops.Operand] = [source.pointer, made.pointer, *sizes]
    cost = affine.guess(affine.product(x.shape))
    low.add(loops.Launch(procedure, arguments, allocates=[made.buffer], is_timed=True, is_threaded=True, cost=cost))
    return made


@rule("argsort")
def _argsort(low: Lowering, node: Node, x: Tensor, count: Size) -> Tensor:
    axis = node.attrs["axis"]
    if node.fallible:
        low.require(apply("inside", count, x.shape[axis] + 1), RuntimeError, "selected index k out of range")
    source, made = low.dense(x), low.empty(DType.int64, replaced(x.shape, axis, count))
    arguments: list[loops.Operand] = [element_type(x.dtype), source.pointer, *_around(x.shape, axis), count]
    ties: loops.Operand = TIES.index(name := node.attrs.get("ties", "stable"))
    if name == "sort" and len(x.shape) == 1 and x.dtype.is_integer and not node.attrs["descending"]:
        ties = apply("where", apply("lt", count, _STABLE_INTEGERS), ties, TIES.index("stable"))
    arguments += [int(node.attrs["descending"]), ties, made.pointer]
    cost = 20 * affine.guess(affine.product(x.shape))
    low.add(loops.Call(routines.ARGSORT, arguments, allocates=[made.buffer], is_timed=True, cost=cost))
    return made
