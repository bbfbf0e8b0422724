"""Matrix products and attention: calls of the runtime's kernels, or small loops of their own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Block, Expr, Size, Var, affine, expressions, routines
from anabranch.backends.native.lower import tensors
from anabranch.backends.native.lower.context import Lowering, rule
from anabranch.backends.native.lower.invariant_copies import is_filled
from anabranch.backends.native.lower.rules.elementwise import element_type
from anabranch.backends.native.lower.rules.movement import reshape
from anabranch.backends.native.lower.rules.reductions import reduced
from anabranch.backends.native.lower.tensors import Stored, Tensor
from anabranch.ir import DType, Node
from anabranch.ir.sizes import hint

_SMALL_WORK = 1 << 19  # Products of no more multiplications than this get code of their own.
_SMALL_MATRIX, _CACHED_MATRIX = 1 << 17, 1 << 20
_PACKED_ROWS = 4  # As in matmul_paths.h.
_SHALLOW, _NARROW, _VERY_FEW_ROWS, _FEW_ROWS = 4, 8, 8, 32
_DEEP = 256  # Sums this long pay for adding up their lanes.
_MANY_ROWS = 16  # They pay for a copy of the other operand.
_PACKED_FOR_FEW_ROWS = 64 << 20  # Bytes.
_ACTIVATIONS = {"relu", "gelu", "silu", "tanh", "sigmoid"}


def library_call(
    low: Lowering, routine: loops.Routine, arguments: Sequence[loops.Operand], made: Stored, cost: float
) -> loops.Call:
    """A kernel of the runtime that fills a new tensor, on as many threads as pays."""
    call = loops.Call(routine, arguments, allocates=[made.buffer], cost=cost, is_threaded=True, is_timed=True)
    low.add(call)
    return call


def activation_after(low: Lowering, result: Any, made: Tensor) -> loops.Option | None:
    """Take over the activation that alone reads a value."""
    reader = low.uses.only_reader(result)
    if reader is None or reader.op.name not in _ACTIVATIONS or not made.dtype.is_float:
        return None
    low.absorbed[reader] = None
    low.values[reader.result], low.checks_of[reader.result] = made, low.after
    return loops.Option(reader.op.name + "_tanh" * reader.attrs.get("approximate", False))


@rule("linear")
def _linear(low: Lowering, node: Node, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
    low.require_equal(x.shape[-1], weight.shape[1], "mat1 and mat2 shapes cannot be multiplied ({} and {})")
    for other in bias:
        low.require_equal(other.shape[0], weight.shape[0], "a bias of size {} does not match {} outputs")
    return _product(low, node, x, tensors.permuted(weight, (1, 0)), *bias)


@rule("matmul")
def _matmul(low: Lowering, node: Node, a: Tensor, b: Tensor) -> Tensor:
    low.require_equal(a.shape[-1], b.shape[-2], "mat1 and mat2 shapes cannot be multiplied ({} and {})")
    return _product(low, node, a, b) if len(b.shape) == 2 else _batched(low, a, b)


def _as_loops(low: Lowering, a: Tensor, b: Tensor, batch: Sequence[Size]) -> Tensor:
    """The product as a sum of products, which fuses with its neighbours."""
    (m, _), (k, n), rank = a.shape[-2:], b.shape[-2:], len(batch)
    k = k if isinstance(k, int) else a.shape[-1]
    shape = (*batch, m, n, k)
    rows = tensors.view(low.stretched(a, (*batch, *a.shape[-2:])), shape, lambda at: (*at[: rank + 1], at[-1]))
    columns = tensors.view(low.stretched(b, (*batch, *b.shape[-2:])), shape, lambda at: (*at[:rank], at[-1], at[-2]))
    return reduced(low, low.applied("mul", rows, columns), "sum", [rank + 2])


def _suits_loops(m: Size, n: Size, k: Size, dtype: DType) -> bool:
    return (m == 1 and n == 1) or (isinstance(k, int) and k <= _SHALLOW) or not dtype.is_float


def _product(low: Lowering, node: Node, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Any leading axes of `a` are more rows."""
    shape, m, n = (*a.shape[:-1], b.shape[1]), affine.product(a.shape[:-1]), b.shape[1]
    k = b.shape[0] if isinstance(b.shape[0], int) else a.shape[-1]
    if _suits_loops(m, n, k, a.dtype):
        made = _as_loops(low, a, b, a.shape[:-2]) if a.shape[1:] else _as_loops(low, tensors.unsqueezed(a, 0), b, ())
        made = reshape(low, made, shape)
        return made if bias is None else low.applied("add", made, tensors.window(bias, [0], [n]))
    left, right = low.stored(reshape(low, low.stored(a), (m, k))), low.stored(b)
    offsets, made = low.dense(bias).pointer if bias else None, low.empty(a.dtype, shape)
    if n == 1 and not bias:  # A column is a row of the transposed product.
        left, right, m, n = _transposed(right), _transposed(left), n, m
    # Vectors should run along the columns of a narrow matrix.
    if _is_narrow(low, right) and left.strides[1] == 1 and right.strides[0] != 1:
        if columns := low.invariants.transposed(right):
            right = low.invariants.fill(right, columns)
        elif affine.guess(m) >= _MANY_ROWS:
            right = _transposed(low.dense(_transposed(right)))
    cost = low.target.multiply_add * max(affine.guess(m), 4) * affine.guess(n) * affine.guess(k)
    if _small(low, (m, n, k), left, right, made, offsets, cost):
        return made
    activation = activation_after(low, node.result, made)
    fields = _operands((m, n, k), left, right, made)
    fields |= {"bias": offsets, "activation": activation, "packed": _packed(low, m, right)}
    call = library_call(low, routines.matmul(a.dtype), [loops.Record("product", fields)], made, cost)
    seen = [hint(size) for size in node.operands[0].type.shape[:-1]]  # Unlike a plan, this trusts a hint of 1.
    call.is_tunable = None not in seen and _is_small(math.prod(filter(None, seen)), n, k)
    return made


def _is_small(m: Size, n: Size, k: Size) -> bool:
    return affine.guess(m * n * k) <= _SMALL_WORK and affine.guess(n * k) <= _SMALL_MATRIX


def _is_narrow(low: Lowering, b: Stored) -> bool:
    k, n = map(affine.guess, b.shape)
    return n < _NARROW <= k or (n % low.target.lanes != 0 and n < 2 * low.target.lanes and k >= _DEEP)


def _transposed(x: Stored) -> Stored:
    return Stored(x.dtype, x.shape[::-1], x.buffer, x.strides[::-1], x.offset)


def _operands(sizes: Sequence[Size], a: Stored, b: Stored, c: Stored) -> dict[str, Any]:
    m, n, k = sizes
    left = {"a": a.pointer, "a_row": a.strides[-2], "a_column": a.strides[-1] if k != 1 else 1}
    right = {"b": b.pointer, "b_row": b.strides[-2], "b_column": b.strides[-1] if n != 1 else 1}
    return {"m": m, "n": n, "k": k, **left, **right, "c": c.pointer, "c_row": n}


def _cache_key(b: Stored, form: object) -> tuple[Any, ...]:
    return form, id(b.buffer.constant), b.shape, b.strides, b.offset


def _cached(
    low: Lowering, b: Stored, form: object, routine: loops.Routine, arguments: Sequence[loops.Operand]
) -> loops.Pointer:
    """What the first run that needed it made of a constant."""
    caches, made = low.program.caches, low.buffer(b.dtype, owned=False)
    number, _ = caches.setdefault(_cache_key(b, form), (len(caches), b.buffer.constant))
    low.add(loops.Call(routine, arguments, loops.Data(made), cache=number))
    return loops.Pointer(made)


def _is_within_budget(low: Lowering, key: Any, size: int) -> bool:
    """A few rows read a large matrix almost as fast as it lies, so only so many of those are stored twice."""
    sizes = low.facts.setdefault("packed bytes", {})
    if sum((sizes | {key: size}).values()) <= _PACKED_FOR_FEW_ROWS:
        sizes[key] = size
    return key in sizes


def _packed(low: Lowering, m: Size, b: Stored) -> loops.Operand:
    """A copy in the order in which the runtime reads it, of a constant or of what a loop does not change."""
    count, arguments = affine.guess(affine.product(b.shape)), [b.pointer, *b.shape, *b.strides]
    size, routine = count * b.dtype.itemsize, routines.pack(b.dtype)
    if b.buffer.constant is not None and b.is_fixed:
        rows = m if isinstance(m, int) else 0
        is_needless = count > _SMALL_MATRIX and rows <= _FEW_ROWS
        if is_needless and (rows <= _VERY_FEW_ROWS or not _is_within_budget(low, _cache_key(b, "packed"), size)):
            return None
        return _cached(low, b, "packed", routine, [None, *arguments])
    outside, key = low.invariants.around_loop(b.buffer), ("packed", b.buffer, b.shape, b.strides, b.offset)
    pays = (affine.expected(m) or 0) >= (_PACKED_ROWS if count <= _CACHED_MATRIX else _VERY_FEW_ROWS)
    if not (outside and pays and low.invariants.is_steady(b)) or _is_narrow(low, b):
        return None
    if not _is_within_budget(low, key, size):
        return None
    made = low.invariants.reserved(key, outside, b.dtype)
    made.size = expressions.saturating_product([b.shape[0], b.shape[1] * b.dtype.itemsize + 256])
    low.invariants.once(made, lambda: low.add(loops.Call(routine, [loops.Pointer(made), *arguments], is_threaded=True)))
    return loops.Pointer(made)


def _takes_turns(low: Lowering, m: Size, b: Stored) -> int:
    """A matrix that just overflows the first cache is read forwards and backwards in turn, which keeps a part there."""
    size = affine.guess(affine.product(b.shape)) * b.dtype.itemsize
    return int(m == 1 and low.target.first_cache <= size <= 4 * low.target.first_cache)


def _panels(low: Lowering, m: Size, a: Stored, b: Stored) -> loops.Operand:
    """A copy of `b` in panels, if one copy serves many rows: of a constant, in a loop, or at once."""
    if not b.is_fixed or (_is_narrow(low, b) and a.strides[1] == 1):
        return None
    arguments: list[loops.Operand] = [b.pointer, b.dtype.itemsize, m, _takes_turns(low, m, b), *b.shape, *b.strides]
    if b.buffer.constant is not None:
        return _cached(low, b, min(affine.guess(m), 3), routines.PANELS, [None, *arguments])
    outside = low.invariants.around_loop(b.buffer)
    if outside is None and (b.strides[1] == 1 or affine.guess(m) < _MANY_ROWS):
        return None
    key = "panels", m, b.buffer, b.shape, b.strides, b.offset
    made = low.invariants.reserved(key, outside or low.scopes[-1], b.dtype)
    low.add(loops.Call(routines.PANELS, [loops.Slot(made), *arguments], unless=is_filled(made)))
    return loops.Contents(made)


def _small(
    low: Lowering, sizes: Sequence[Size], a: Stored, b: Stored, c: Stored, bias: loops.Pointer | None, cost: float
) -> bool:
    """Compute a small product of known size with code of its own, where that is fast."""
    m, n, k = sizes
    if not all(isinstance(size, int) for size in (*sizes, *a.strides, *b.strides)) or 0 in sizes:
        return False
    if not _is_small(m, n, k):
        return False
    panels = _panels(low, m, a, b)
    if not (panels or b.strides[1] == 1 or a.strides[1] == b.strides[0] == 1):
        return False
    parameters, turn = [low.program.parameter(place, a.dtype) for place in range(4)], Var("turn")
    left, right, result, offsets = map(loops.Pointer, parameters)
    fields, narrow = _operands(sizes, a, b, c), _takes_turns(low, m, b) if panels else 0
    arguments = [m, n, k, left, fields["a_row"], fields["a_column"], right]
    if panels:
        arguments += [result, bias and offsets, narrow, turn]
    else:
        arguments += [fields["b_row"], fields["b_column"], result, n, bias and offsets]
    body: Block = [loops.Assume(Expr("defined", DType.bool, detail=offsets.buffer))] if bias else []
    body.append(loops.Call(routines.inline_matmul(a.dtype, bool(panels)), tuple(arguments)))
    given = [a.pointer, panels or b.pointer, c.pointer, bias, loops.RunState("turn") if narrow else 0]
    procedure = low.program.add(loops.Procedure([*parameters, turn], body))
    low.add(loops.Launch(procedure, given, allocates=[c.buffer], cost=cost, is_timed=True))
    return True


def _batched(low: Lowering, a: Tensor, b: Tensor) -> Tensor:
    if _suits_loops(a.shape[-2], b.shape[-1], a.shape[-1], a.dtype):
        return _as_loops(low, a, b, low.broadcast_shape([a.shape[:-2], b.shape[:-2]]))
    return _by_routine(low, routines.matmul(a.dtype), a, b)


def _by_routine(low: Lowering, routine: loops.Routine, a: Tensor, b: Tensor, *others: loops.Operand) -> Tensor:
    batch, (m, k), n = low.broadcast_shape([a.shape[:-2], b.shape[:-2]]), a.shape[-2:], b.shape[-1]
    left, right = (low.stored(low.stretched(low.stored(x), (*batch, *x.shape[-2:]))) for x in (a, b))
    made = low.empty(a.dtype, (*batch, m, n))
    axes = [list(axis) for axis in zip(batch, left.strides, right.strides, strict=False)]
    fields = _operands((m, n, k), left, right, made) | {
        "batch_rank": len(batch),
        "batch": loops.Record("batch_axis", axes),
    }
    cost = low.target.multiply_add * affine.guess(affine.product(made.shape)) * affine.guess(k)
    library_call(low, routine, [loops.Record("product", fields), *others], made, cost)
    return made


@rule("narrow_matmul")
def _narrow_matmul(low: Lowering, node: Node, a: Tensor, b: Tensor, *scale: Tensor) -> Tensor:
    low.require_equal(a.shape[-1], b.shape[-2], "mat1 and mat2 shapes cannot be multiplied ({} and {})")
    fields: dict[str, Any] = {"element": element_type(b.dtype), "rounding": element_type(node.attrs["rounding"])}
    for x in scale:
        wide = low.stored(tensors.cast(x, a.dtype))
        fields |= {"scales": wide.pointer, "parts": x.shape, "strides": wide.strides}
        fields["scale_element"] = element_type(x.dtype)
    return _by_routine(low, routines.NARROW_MATMUL, a, b, loops.Record("decoding", fields))
