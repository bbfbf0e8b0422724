"""Reads and writes through a chain of views, as pure operations on the whole tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from anabranch.ir import Op, Value, as_value, ops
from anabranch.passes.memory.strides.strided import Strided, from_the_start

_GATHERS = (ops.gather_view, ops.as_strided)


class Step(NamedTuple):
    op: Op
    operands: Sequence[Value]  # Those after the tensor.
    attrs: dict[str, Any]
    history: Value | None = None  # For a `detach` or `watch`: the key of the value that gradients go to.

    def shape(self) -> Sequence[Any] | None:
        """That of the result, if the operands alone tell it."""
        if self.op is ops.as_strided:
            return self.operands[1 : len(self.operands) // 2 + 1]
        return self.operands[0].shape if self.op is ops.gather_view else None

    def places(self, device: str) -> Value:
        if self.op is ops.gather_view:
            return self.operands[0]
        offset, *axes = self.operands
        return Strided(offset, axes[: len(axes) // 2], axes[len(axes) // 2 :]).places(device)

    def read(self, x: Value) -> Value:
        if self.op is ops.contiguous:
            return x
        if self.op in _GATHERS:
            return ops.index(flatten(x), self.places(x.device), wrap=False, error="RuntimeError")
        return (ops.reshape if self.op is ops.view else self.op)(x, *self.operands, **self.attrs)


def flatten(x: Value) -> Value:
    return x if x.rank == 1 else ops.reshape(x, ops.product(x.shape))


def expanded(x: Value, shape: Sequence[Any]) -> Value:
    facts = tuple(size.type.value if isinstance(size, Value) else size for size in shape)
    return x if x.type.shape == facts else ops.expand(x, *shape)


class _Window:
    """Any number of slices, selections, permutations and new axes, composed into one window."""

    def __init__(self, base: Value) -> None:
        self.base = base
        self.axes: list[int | None] = list(range(base.rank))  # The base's axis for each of the view's.
        self.bounds: dict[int, tuple[Any, Any, Any]] = {}

    def narrow(self, axis: int, start: Any, count: Any, step: Any) -> None:
        first, _, stride = self.bounds.get(axis, (0, None, 1))
        self.bounds[axis] = first + start * stride, count, 1 if ops.known(count) == 1 else step * stride

    def absorb(self, step: Step) -> bool:
        op, operands, attrs, _ = step
        if op is ops.permute:
            self.axes = [self.axes[axis] for axis in attrs["dims"]]
        elif op is ops.unsqueeze:
            self.axes.insert(attrs["axis"], None)
        elif op is ops.select:
            if (axis := self.axes.pop(attrs["axis"])) is not None:
                length = self.bounds[axis][1] if axis in self.bounds else self.base.size(axis)
                self.narrow(axis, from_the_start(operands[0], length), 1, 1)
        elif op is ops.slice_ and None not in (axes := [self.axes[axis] for axis in attrs["axes"]]):
            for place, axis in enumerate(axes):
                assert axis is not None
                self.narrow(axis, *operands[3 * place : 3 * place + 3])
        else:
            return op in (ops.contiguous, ops.detach, ops.watch)
        return True

    def update(self, value: Value) -> Value:
        while value.rank < len(self.axes):
            value = ops.unsqueeze(value, axis=0)
        for place in reversed(range(len(self.axes))):
            if self.axes[place] is None:
                value = ops.select(value, 0, axis=place)
        axes = [axis for axis in self.axes if axis is not None]
        if axes != sorted(axes):
            value = ops.permute(value, dims=tuple(map(axes.index, sorted(axes))))
        for axis in sorted(set(range(self.base.rank)) - set(axes)):
            value = ops.unsqueeze(value, axis=axis)
        if not self.bounds:
            return expanded(value, self.base.shape)
        bounds = [bound for axis in sorted(self.bounds) for bound in self.bounds[axis]]
        return ops.update(self.base, value, *bounds, axes=tuple(sorted(self.bounds)), combine="set")


def is_window(value: Value, base: Value, bounds: Sequence[Value], axes: Sequence[int]) -> bool:
    """Whether the value is that very window of `base`, by way of slices, selections and new axes."""
    chain: list[Step] = []
    while value is not base:
        if not (node := value.made_by(ops.slice_, ops.select, ops.unsqueeze)):
            return False
        value, *operands = node.operands
        chain.insert(0, Step(node.op, operands, node.attrs))
    window = _Window(base)
    if not all(map(window.absorb, chain)) or sorted(window.bounds) != sorted(axes):
        return False
    pairs = zip((as_value(bound) for axis in axes for bound in window.bounds[axis]), bounds, strict=True)
    is_in_order = all(axis in (None, place) for place, axis in enumerate(window.axes))
    return is_in_order and all(a is b or (a.type.value is not None and a.type == b.type) for a, b in pairs)


def put(base: Value, chain: Sequence[Step], value: Value) -> Value:
    """`base` with the view replaced by `value`, which is known to expand to it."""
    window, length = _Window(base), 0
    while length < len(chain) and window.absorb(chain[length]):
        length += 1
    if length == len(chain):
        return window.update(value)
    inner, (step, *rest) = base, chain[length:]
    for earlier in chain[:length]:
        inner = earlier.read(inner)
    shape = inner.shape
    if step.op is ops.slice_:
        return window.update(put(inner, chain[length:], value))
    if step.op in _GATHERS:  # Only the places that the rest picks are written, since others may be the same ones.
        places = step.places(base.device)
        for later in rest:
            places = places if later.op in (ops.detach, ops.watch) else later.read(places)
        value = expanded(value, places.shape)
        value = ops.index_put(flatten(inner), value, places, combine="set", wrap=False, error="RuntimeError")
    else:
        value = put(step.read(inner), rest, value)
    return window.update(ops.reshape(value, *shape))
