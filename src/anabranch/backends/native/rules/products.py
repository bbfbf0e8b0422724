"""Matrix products and attention: calls of the runtime's kernels, or small loops of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.backends.native import poly, routines, tensors
from anabranch.backends.native.ctext import NAMES
from anabranch.backends.native.expressions import Expr, apply
from anabranch.backends.native.kernels import LANES
from anabranch.backends.native.lowering import Lowering, rule
from anabranch.backends.native.poly import Size, text
from anabranch.backends.native.rules.movement import reshape
from anabranch.backends.native.rules.reductions import reduced
from anabranch.backends.native.tensors import Stored, Tensor
from anabranch.ir import DType, Node, ops

MULTIPLY_ADD = 0.02  # Nanoseconds.
_SMALL_WORK = 1 << 19  # Products of no more multiplications than this get code of their own.
_SMALL_MATRIX = 1 << 17
_SHALLOW, _NARROW, _VERY_FEW_ROWS, _FEW_ROWS = 4, 8, 8, 32
_JUST_TOO_LARGE = range(32 << 10, (128 << 10) + 1)  # Bytes, for the first cache.
_DEEP = 256  # Sums this long pay for adding up their lanes.
_MANY_ROWS = 16  # They pay for a copy of the other operand.
_PACKED_FOR_FEW_ROWS = 64 << 20  # Bytes.
_ACTIVATIONS = {"relu": "AB_RELU", "gelu": "AB_GELU", "silu": "AB_SILU", "tanh": "AB_TANH", "sigmoid": "AB_SIGMOID"}


def takes_whole(node: Node) -> bool:
    """Whether a composite has a rule for these operands. If not, it is decomposed."""
    if node.op in (ops.conv, ops.max_pool, ops.attention):
        return node.result.dtype is DType.float32 and node.result.rank <= 4
    return True


def fields_of(**fields: Any) -> str:
    def show(value: Any) -> str:
        if isinstance(value, (list, tuple)):
            return "{" + ", ".join(map(show, value)) + "}"
        return value if isinstance(value, str) else text(value)

    return "{" + ", ".join(f".{name} = {show(value)}" for name, value in fields.items() if value is not None) + "}"


def activation_after(low: Lowering, result: Any, made: Tensor) -> str | None:
    """Take over the activation that alone reads a value, and give its code."""
    reader = low.uses.only_reader(result)
    if reader is None or reader.op.name not in _ACTIVATIONS or not made.dtype.is_float:
        return None
    low.absorbed[reader] = None
    low.values[reader.result], low.guards_of[reader.result] = made, low.guards
    return _ACTIVATIONS[reader.op.name] + "_TANH" * reader.attrs.get("approximate", False)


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
    return reduced(low, tensors.mapped(a.dtype, lambda x, y: apply("mul", x, y), [rows, columns]), "sum", [rank + 2])


def _suits_loops(m: Size, n: Size, k: Size, dtype: DType) -> bool:
    return (m == 1 and n == 1) or (isinstance(k, int) and k <= _SHALLOW) or not dtype.is_float


def _product(low: Lowering, node: Node, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Any leading axes of `a` are more rows."""
    shape, m, n = (*a.shape[:-1], b.shape[1]), poly.product(a.shape[:-1]), b.shape[1]
    k = b.shape[0] if isinstance(b.shape[0], int) else a.shape[-1]
    if _suits_loops(m, n, k, a.dtype):
        made = _as_loops(low, a, b, a.shape[:-2]) if a.shape[1:] else _as_loops(low, tensors.unsqueezed(a, 0), b, ())
        made = reshape(low, made, shape)
        if bias is None:
            return made
        return low.combined(a.dtype, lambda x, y: apply("add", x, y), [made, tensors.view(bias, (n,), lambda at: at)])
    left, right = low.stored(reshape(low, low.stored(a), (m, k))), low.stored(b)
    offsets, made = low.dense(bias).pointer if bias else None, low.empty(a.dtype, shape)
    if n == 1 and not bias:  # A column is a row of the transposed product.
        left, right, m, n = _transposed(right), _transposed(left), n, m
    if _is_narrow(right) and left.strides[1] == 1 and right.strides[0] != 1:  # Vectors should run along its columns.
        if columns := low.hoisted.turned(right):
            right = low.hoisted.fill(right, columns)
        elif poly.guess(m) >= _MANY_ROWS:
            right = _transposed(low.dense(_transposed(right)))
    cost = MULTIPLY_ADD * max(poly.guess(m), 4) * poly.guess(n) * poly.guess(k)
    if _small(low, (m, n, k), left, right, made, offsets, cost):
        return made
    activation = activation_after(low, node.result, made)
    product = fields_of(
        **_operands((m, n, k), left, right, made), bias=offsets, activation=activation, packed=_packed(low, m, right)
    )
    call = routines.checked(f"ab_matmul_{NAMES[a.dtype]}(&(ab_product){product})")
    low.code(call, allocates=[made.buffer], cost=cost, shares=True, timed=True)
    return made


def _is_narrow(b: Stored) -> bool:
    k, n = map(poly.guess, b.shape)
    return n < _NARROW <= k or (n % LANES != 0 and n < 2 * LANES and k >= _DEEP)


def _transposed(x: Stored) -> Stored:
    return Stored(x.dtype, x.shape[::-1], x.buffer, x.strides[::-1], x.offset)


def _operands(sizes: Sequence[Size], a: Stored, b: Stored, c: Stored) -> dict[str, Any]:
    m, n, k = sizes
    left = {"a": a.pointer, "a_row": a.strides[-2], "a_column": a.strides[-1] if k != 1 else 1}
    right = {"b": b.pointer, "b_row": b.strides[-2], "b_column": b.strides[-1] if n != 1 else 1}
    return {"m": m, "n": n, "k": k, **left, **right, "c": c.pointer, "c_row": n}


def _cache_key(b: Stored, form: object) -> tuple[Any, ...]:
    return form, id(b.buffer.constant), b.shape, b.strides, b.offset


def _cached(low: Lowering, b: Stored, form: object, making: str) -> str:
    """A variable with what the first run that needed it made of a constant. It is null if that failed."""
    place, _ = low.caches.setdefault(_cache_key(b, form), (len(low.caches), b.buffer.constant))
    name, cache = low.variable("void *"), f"cx->run->caches + {place}"
    low.code(f"if (!({name} = __atomic_load_n({cache}, __ATOMIC_ACQUIRE))) {name} = ab_cached({cache}, {making});")
    return name


def _packed(low: Lowering, m: Size, b: Stored) -> str | None:
    """A few rows read a large constant almost as fast as it lies, so only so many of those are stored twice."""
    if b.buffer.constant is None or not b.is_fixed:
        return None
    count, rows = poly.guess(poly.product(b.shape)), m if isinstance(m, int) else 0
    if count > _SMALL_MATRIX and rows <= _FEW_ROWS:
        is_new = _cache_key(b, "packed") not in low.caches
        spent = low.facts.get("packed bytes", 0) + is_new * count * b.dtype.itemsize
        if rows <= _VERY_FEW_ROWS or spent > _PACKED_FOR_FEW_ROWS:
            return None
        low.facts["packed bytes"] = spent
    return _cached(
        low, b, "packed", f"ab_pack_{NAMES[b.dtype]}({b.pointer}, {', '.join(map(text, (*b.shape, *b.strides)))})"
    )


def _takes_turns(m: Size, b: Stored) -> int:
    """Whether its panels are the narrow ones of panels.h."""
    return int(m == 1 and poly.guess(poly.product(b.shape)) * b.dtype.itemsize in _JUST_TOO_LARGE)


def _panels(low: Lowering, m: Size, a: Stored, b: Stored) -> str | None:
    """A variable with a copy of `b` in panels, if one copy serves many rows: of a constant, in a loop, or at once."""
    if not b.is_fixed or (_is_narrow(b) and a.strides[1] == 1):
        return None
    arguments = f"{b.pointer}, {', '.join(map(text, (b.dtype.itemsize, m, _takes_turns(m, b), *b.shape, *b.strides)))}"
    if b.buffer.constant is not None:
        name = _cached(low, b, min(poly.guess(m), 3), f"ab_panels(cx, 0, {arguments})")
        low.fail_if(f"!{name}", "")
        return name
    outside = low.hoisted.around_loop(b.buffer)
    if outside is None and (b.strides[1] == 1 or poly.guess(m) < _MANY_ROWS):
        return None
    slot = low.hoisted.reserved(("panels", m, b.buffer, b.shape, b.strides, b.offset), outside or low.blocks[-1]).slot
    low.code(f"if (!{slot} && !ab_panels(cx, &{slot}, {arguments})) goto fail;", changes=[slot])
    return f"(void *){slot}->words"


_SMALL = """void KERNEL(const {T} *a, const {T} *b, {T} *c, const {T} *bias, int turn) {{
    if ({biased}) __builtin_unreachable();
    {call};
}}"""
_FROM_PANELS = "ab_panel_matmul_{T}({m}, {n}, {k}, a, {a_row}, {a_column}, b, c, {bias}, {narrow}, turn)"
_AS_IT_LIES = "ab_small_matmul_{T}({m}, {n}, {k}, a, {a_row}, {a_column}, b, {b_row}, {b_column}, c, {n}, {bias})"


def _small(
    low: Lowering, sizes: Sequence[Size], a: Stored, b: Stored, c: Stored, bias: str | None, cost: float
) -> bool:
    """Compute a small product of known size with code of its own, where that is fast."""
    m, n, k = sizes
    if not all(isinstance(size, int) for size in (*sizes, *a.strides, *b.strides)) or 0 in sizes:
        return False
    if poly.guess(m * n * k) > _SMALL_WORK or poly.guess(n * k) > _SMALL_MATRIX:
        return False
    panels = _panels(low, m, a, b)
    if not (panels or b.strides[1] == 1 or a.strides[1] == b.strides[0] == 1):
        return False
    fields = {**_operands(sizes, a, b, c), "T": NAMES[a.dtype], "bias": "bias" if bias else 0}
    fields["narrow"] = _takes_turns(m, b) if panels else 0
    call = (_FROM_PANELS if panels else _AS_IT_LIES).format(**fields)
    name = routines.add(low.routines, _SMALL.format(T=fields["T"], biased="!bias" if bias else 0, call=call))
    turn = "cx->turn ^= 1" if fields["narrow"] else 0
    line = f"{name}({a.pointer}, {panels or b.pointer}, {c.pointer}, {bias or 0}, {turn});"
    low.code(line, allocates=[c.buffer], cost=cost, timed=True)
    return True


def _batched(low: Lowering, a: Tensor, b: Tensor) -> Tensor:
    batch, (m, k), n = low.broadcast_shape([a.shape[:-2], b.shape[:-2]]), a.shape[-2:], b.shape[-1]
    if _suits_loops(m, n, k, a.dtype):
        return _as_loops(low, a, b, batch)
    left, right = (low.stored(low.stretched(low.stored(x), (*batch, *x.shape[-2:]))) for x in (a, b))
    made = low.empty(a.dtype, (*batch, m, n))
    axes = ", ".join(
        fields_of(size=size, a=x, b=y) for size, x, y in zip(batch, left.strides, right.strides, strict=False)
    )
    product = fields_of(
        **_operands((m, n, k), left, right, made), batch_rank=len(batch), batch=f"(ab_batch_axis[]){{{axes}}}"
    )
    call = routines.checked(f"ab_matmul_{NAMES[a.dtype]}(&(ab_product){product})")
    cost = MULTIPLY_ADD * poly.guess(poly.product(made.shape)) * poly.guess(k)
    low.code(call, allocates=[made.buffer], cost=cost, shares=True, timed=True)
    return made


@rule("attention")
def _attention(low: Lowering, node: Node, q: Tensor, k: Tensor, v: Tensor, scale: Expr, *mask: Tensor) -> Tensor:
    low.require_equal(q.shape[-1], k.shape[-1], "queries of size {} do not match keys of size {}")
    scores = (*low.broadcast_shape([q.shape[:-2], k.shape[:-2]]), q.shape[-2], k.shape[-2])
    masks = [low.stretched(low.stored(other), scores, node.fallible) for other in mask]
    low.require_equal(k.shape[-2], v.shape[-2], "{} keys do not match {} values")
    leading = low.broadcast_shape([scores[:-2], v.shape[:-2]])
    batch, heads = (1, 1, *leading)[-2:]
    fields: dict[str, Any] = {"batch": batch, "heads": heads, "queries": q.shape[-2], "keys": k.shape[-2]}
    fields |= {
        "depth": q.shape[-1],
        "values": v.shape[-1],
        "scale": low.element(scale),
        "causal": int(node.attrs["causal"]),
    }
    for name, x in zip(("q", "k", "v", "mask"), (q, k, v, *masks), strict=False):
        wide = low.stored(low.stretched(low.stored(x), (batch, heads, *x.shape[-2:])))
        fields[name] = [wide.pointer, wide.strides]
    # The heads lie side by side, as the projection that usually follows wants them.
    made = low.empty(q.dtype, (batch, q.shape[-2], heads, v.shape[-1]))
    result = low.stored(tensors.permuted(made, (0, 2, 1, 3)))
    is_bool = int(any(other.dtype is DType.bool for other in mask))
    fields |= {"mask_is_bool": is_bool, "y": made.pointer, "y_strides": result.strides[:3]}
    call = f"ab_attention_f32(&(ab_attention){fields_of(**fields)})"
    cost = 2 * MULTIPLY_ADD * poly.guess(poly.product(made.shape)) * poly.guess(k.shape[-2])
    low.code(routines.checked(call), allocates=[made.buffer], cost=cost, shares=True, timed=True)
    return tensors.view(result, (*leading, *result.shape[2:]), lambda at: (0, 0, *at)[-4:])
