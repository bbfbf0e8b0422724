"""Gradients of views, indexing and updates. A read adds to its base's adjoint in place; a write saves only indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anabranch.autodiff.adjoints import zeros_like
from anabranch.autodiff.rules.table import tensor_rule, unbroadcast, where
from anabranch.autodiff.state import Gradients
from anabranch.ir import DType, Node, Value, ops
from anabranch.ir.ops.movement import replaced

Window = dict[int, tuple[Any, Any, Any]]  # By axis: start, count and step.
_MOST_TILES = 16
_FOLLOWED = (ops.select, ops.slice_, ops.permute, ops.unsqueeze)


@tensor_rule(ops.reshape)
def _reshape(d: Gradients, g: Value, y: Value, x: Value, *shape: Value) -> None:
    d.give(x, lambda: ops.reshape(g, *x.shape))


@tensor_rule(ops.expand)
def _expand(d: Gradients, g: Value, y: Value, x: Value, *shape: Value) -> None:
    d.give(x, lambda: unbroadcast(g, x, y.type.shape))


@tensor_rule(ops.flip)
def _flip(d: Gradients, g: Value, y: Value, x: Value, *, axes: tuple[int, ...]) -> None:
    d.give(x, lambda: ops.flip(g, axes=axes))


@tensor_rule(ops.concat)
def _concat(d: Gradients, g: Value, y: Value, *parts: Value, axis: int) -> None:
    start = 0
    for part in parts:
        d.give(part, lambda: ops.slice_(g, start, part.size(axis), 1, axes=(axis,)))  # noqa: B023
        start = start + part.size(axis)


def _window(bounds: Sequence[Any], axes: Sequence[int]) -> Window:
    return {axis: (bounds[3 * at], bounds[3 * at + 1], bounds[3 * at + 2]) for at, axis in enumerate(axes)}


def _through(view: Node, g: Value, window: Window) -> tuple[Value, Window]:
    """A gradient for a window of a view, as one for a window of the view's operand."""
    x, *bounds = view.operands
    if view.op is ops.permute:
        dims = view.attrs["dims"]
        return ops.permute(g, dims=tuple(map(dims.index, range(x.rank)))), {dims[a]: w for a, w in window.items()}
    if view.op is ops.slice_:
        outer = _window(bounds, view.attrs["axes"])
        for axis, (start, count, step) in window.items():
            first, _, stride = outer.get(axis, (0, None, 1))
            outer[axis] = first + start * stride, count, step * stride
        return g, outer
    axis = view.attrs["axis"]
    if view.op is ops.unsqueeze:
        return ops.select(g, 0, axis=axis), {a - (a > axis): w for a, w in window.items()}
    start = ops.apply("where", bounds[0] < 0, bounds[0] + x.size(axis), bounds[0])
    return ops.unsqueeze(g, axis=axis), {a + (a >= axis): w for a, w in window.items()} | {axis: (start, 1, 1)}


@tensor_rule(*_FOLLOWED)
def _view(d: Gradients, g: Value, y: Value, x: Value, *bounds: Value, **attrs: Any) -> None:
    """Follows `x[b][t]` down to `x`, since an adjoint for the whole of `x[b]` would cost its length in each step."""
    assert y.node is not None
    g, window = _through(y.node, g, {})
    while window and x not in d.state and x not in d.inputs and (view := x.node):
        if view.op not in _FOLLOWED or (view.op is ops.unsqueeze and view.attrs["axis"] in window):
            break
        (g, window), x = _through(view, g, window), view.operands[0]
    if not window:
        d.give(x, lambda: g)
    elif d.wants(x):
        axes = tuple(sorted(window))
        flat = [bound for axis in axes for bound in window[axis]]

        def added(old: Value) -> list[Value]:
            total = ops.update(old, g, *flat, axes=axes, combine="add")
            tiles = _tiles(total, axes[0]) if len(axes) == 1 else []
            parts = [ops.expand(part, *replaced(x.shape, axes[0], count)) for part, count in tiles]
            return [ops.concat(*parts, axis=axes[0]) if parts else total]

        d.change(x, lambda: [zeros_like(x)], added)


def _tiles(total: Value, axis: int) -> list[tuple[Value, Value]]:
    """If this is zeros plus parts that tile one axis, as the gradient of a `chunk` is, each part and its length."""
    by_start: dict[Any, tuple[Value, Value]] = {}
    base = total
    while (update := base.made_by(ops.update)) and len(by_start) < _MOST_TILES:
        if update.attrs != {"axes": (axis,), "combine": "add"}:
            return []
        base, part, start, count, step = update.operands
        if step.constant != 1 or count.type.value is None or start.type.value in by_start:
            return []
        by_start[start.type.value] = part, count
    tiles, end = [], 0
    while end in by_start:
        tiles.append(by_start.pop(end))
        end += tiles[-1][1].type.value
    zeros = base.made_by(ops.full)
    is_tiled = zeros and zeros.operands[0].constant == 0 and not by_start and end == total.type.shape[axis]
    return tiles if is_tiled else []


@tensor_rule(ops.update)
def _update(
    d: Gradients, g: Value, y: Value, base: Value, value: Value, *bounds: Value, axes: tuple[int, ...], combine: str
) -> None:
    counts = {axis: count.type.value for axis, (_, count, _) in _window(bounds, axes).items()}
    shape = tuple(counts.get(axis, dim) for axis, dim in enumerate(base.type.shape))
    d.give(value, lambda: unbroadcast(ops.clone(ops.slice_(g, *bounds, axes=axes)), value, shape))
    if combine == "add":
        d.give(base, lambda: g)
    else:
        zero = ops.full(0, *[1] * g.rank, dtype=g.dtype, device=g.device)
        d.give(base, lambda: ops.update(g, zero, *bounds, axes=axes, combine="set"))


@tensor_rule(ops.index)
def _index(d: Gradients, g: Value, y: Value, x: Value, *indices: Value, **how: Any) -> None:
    """For `gather`, which raises `RuntimeError`, eager adds up half precision in float32."""

    def added(old: Value) -> list[Value]:
        if not x.dtype.is_half or how["error"] != "RuntimeError":
            return [ops.index_put(old, g, *indices, combine="add", **how)]
        wide = (ops.cast(each, dtype=DType.float32) for each in (old, g))
        return [ops.cast(ops.index_put(*wide, *indices, combine="add", **how), dtype=x.dtype)]

    d.change(x, lambda: [zeros_like(x)], added)


@tensor_rule(ops.index_put)
def _index_put(
    d: Gradients, g: Value, y: Value, base: Value, value: Value, *indices: Value, combine: str, **how: Any
) -> None:
    def pick(x: Value) -> Value:
        return ops.index(x, *indices, **how)

    def put(x: Value, new: Value, combine: str) -> Value:
        return ops.index_put(x, new, *indices, combine=combine, **how)

    def ones(mask: Value) -> Value:
        return ops.cast(mask, dtype=g.dtype)

    shape = ops.index.infer([x.type for x in (base, *indices)], how)[0][0].shape  # type: ignore[union-attr]
    if combine in ("set", "add"):
        # As in PyTorch, a value that a repeated index overwrites still gets a gradient.
        d.give(value, lambda: unbroadcast(pick(g), value, shape))
        d.give(base, lambda: g if combine == "add" else put(g, ops.like(g, 0), "set"))
    elif combine == "mul":
        # The product of the other factors, without a division by zero.
        safe_base, safe_value = where(base.eq(0), 1, base), where(value.eq(0), 1, value)
        product = put(safe_base, safe_value, "mul")
        zeros = put(ones(base.eq(0)), ones(value.eq(0)), "add")

        def others(g: Value, product: Value, zeros: Value, x: Value, safe: Value) -> Value:
            return where(zeros.eq(ones(x.eq(0))), g * product / safe, 0)

        d.give(value, lambda: unbroadcast(others(pick(g), pick(product), pick(zeros), value, safe_value), value, shape))
        d.give(base, lambda: others(g, product, zeros, base, safe_base))
    else:
        kept, chosen = ones(base.eq(y)), ones(value.eq(pick(y)))
        share = g / put(kept, chosen, "add")
        d.give(value, lambda: unbroadcast(pick(share) * chosen, value, shape))
        d.give(base, lambda: share * kept)


def positions(x: Value, axis: int) -> Value:
    """The position along `axis`, as an int64 tensor that broadcasts against `x`."""
    count = x.size(axis)
    return ops.reshape(ops.iota(count, device=x.device), *(count if at == axis else 1 for at in range(x.rank)))


def add_along(d: Gradients, x: Value, g: Value, places: Value, axis: int) -> None:
    """Add `g` to the adjoint of `x`, at `places` along an axis: the reverse of `gather`."""
    indices = [places if at == axis else positions(g, at) for at in range(g.rank)]
    _index(d, g, g, x, *indices, wrap=False, error="IndexError")
