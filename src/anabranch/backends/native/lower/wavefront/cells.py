"""The body of a counted loop, or of two nested ones, as lazy tensors for all of its iterations at once.

Each value gets one more axis for each counter, after its own, so that axes keep their numbers and operands broadcast as
they did. Both sides of a branch are computed, so nothing in a body may fail.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Expr, Size, affine, apply, expressions
from anabranch.backends.native.lower import tensors
from anabranch.backends.native.lower.context import RULES, Lowering
from anabranch.backends.native.lower.rules import reductions
from anabranch.backends.native.lower.tensors import Index, Lazy, Reader, Tensor
from anabranch.backends.native.lower.wavefront.iterations import Iterations, insist, is_linear
from anabranch.backends.native.lower.wavefront.tables import Table, View, Write
from anabranch.ir import Builder, DType, Node, Region, Value, ops
from anabranch.ir.ops.movement import replaced
from anabranch.passes import induction
from anabranch.passes.hoist import is_defined

_MOST_NODES, _MOST_COST = 200, 1000
_LINEAR: dict[str, Callable[..., Size]] = {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")}
_FOR_ANY_NUMBER = {"eq", "ne", "lt", "le", "and", "or", "xor", "not", "where"}
_ON_VECTORS = expressions.FAST | expressions.SLOW


class Cells:
    """An int that is linear in the counters is held as a `Size`, a table as a `View`, and all else as a `Tensor`."""

    def __init__(self, low: Lowering, loop: Node, iterations: Iterations) -> None:
        insist(len(list(loop.walk())) <= _MOST_NODES)
        self.low, self.iterations = low, iterations
        self.tables: list[Table] = []
        self.made: list[Lazy] = []  # What the nodes gave, in order.
        self._values: dict[Value, Any] = {}
        self._depth, self._speculating = 0, False
        self._ends: dict[Table, View] = {}  # What the last loop gave.
        self._looping: set[Tensor] = set()  # Reductions that are not written out.
        # Tensors from outside that some iteration reads, and those that every iteration does. Others may be undefined.
        self._needed: set[Value] = set()
        self._touched: set[Value] = set()
        ends = self._loop(loop, [self._table(x) if x.is_tensor else self._get(x) for x in loop.operands[1:]])
        insist(self.tables and all(map(is_defined, self._needed - self._touched - low.defined)))
        self.results: list[Table | Size] = [end.table if isinstance(end, View) else end for end in ends]
        self.live = dict.fromkeys(part for table in self.tables for part in tensors.parts(table.cell.value))

    def _table(self, initial: Value) -> View:
        insist(initial.rank)
        self._outer(initial)
        self.tables.append(Table(initial, self.iterations))
        return View(self.tables[-1], (None,) * initial.rank)

    def _outer(self, value: Value) -> Tensor:
        x = self.low.values[value]
        insist(value.is_tensor and _is_fixed(value) and x.shape == value.type.shape)
        if value.rank:
            self._needed.add(value)
        return tensors.view(x, (*x.shape, *[1] * len(self.iterations.counts)), lambda at: at[: value.rank])

    def _get(self, value: Value) -> Any:
        if value in self._values:
            return self._values[value]
        if value.is_scalar:
            return self._number(self.low.values[value])
        x = self._outer(value)
        insist(x.cost < tensors.REDUCTION)
        return x

    def _number(self, x: Expr | Size) -> Any:
        return tensors.filled(x, [1] * len(self.iterations.counts)) if isinstance(x, Expr) else x

    def _tensor(self, x: Any) -> Tensor:
        insist(not isinstance(x, View))
        if isinstance(x, bool):
            return self._number(expressions.const(x, DType.bool))
        if not is_linear(x):
            return x
        return Lazy(
            DType.int64, self.iterations.reach(x), lambda read, at: expressions.from_size(self.iterations.at(x, at))
        )

    def _loop(self, node: Node, initial: Sequence[Any]) -> list[Any]:
        insist(self._depth < len(self.iterations.counts) and not self._speculating)
        count, counter = self.iterations.counts[self._depth], self.iterations.counters[self._depth].size
        self._depth += 1
        is_innermost = self._depth == len(self.iterations.counts)
        views, pairs = [x for x in initial if isinstance(x, View)], [*zip(initial, induction.steps(node), strict=True)]
        insist([replace(x, written=None) for x in views] == [View(t, (None,) * t.initial.rank) for t in self.tables])
        insist(all(x in views or (is_linear(x) and step) for x, step in pairs))
        given = [View(x.table, x.selected, is_innermost) if x in views else x + counter * step for x, step in pairs]
        for before, x, after in zip(initial, given, self._region(node.regions[0], given)[1:], strict=True):
            if isinstance(x, View) and is_innermost:
                insist(isinstance(after, View) and after.written and replace(after, written=None) == x)
                x.table.edge, x.table.cell = before.written, after.written
            elif isinstance(x, View):
                insist(after is self._ends[x.table])
        self._ends = {x.table: View(x.table, x.selected) for x in views}
        return [self._ends[x.table] if x in views else x + count * step for x, step in pairs]

    def _region(self, region: Region, arguments: Sequence[Any] = ()) -> list[Any]:
        self._values.update(zip(region.params, arguments, strict=True))
        for node in region.nodes:
            results = self._node(node, [self._get(x) for x in node.operands])
            self._values.update(zip(node.results, results if node.op.many else [results], strict=True))
            if isinstance(results, Lazy):
                insist(results.depth <= tensors.DEEPEST and results.cost <= _MOST_COST)
                results.locations = results.locations or ((node.location,) if node.location else ())
                self.made.append(results)
        return [self._get(result) for result in region.results]

    def _node(self, node: Node, operands: list[Any]) -> Any:
        if node.op is ops.loop:
            return self._loop(node, operands[1:])
        if node.op is ops.if_:
            return self._branch(node, self._tensor(*operands))
        self._touched.update(node.operands, (x.table.initial for x in operands if isinstance(x, View)))
        if node.op is ops.select:
            return self._select(node, *operands)
        if node.op is ops.update:
            return self._update(node, *operands)
        insist(not node.fallible and all(_is_fixed(result) for result in node.results if result.is_tensor))
        if node.op is ops.const:
            return self._number(RULES["const"](self.low, node))
        if node.op is ops.scalar:
            return self._scalar(node, operands)
        return self._on_tensors(node, [self._tensor(x) for x in operands])

    def _on_tensors(self, node: Node, xs: list[Tensor]) -> Tensor:
        op, low, depth = node.op, self.low, len(self.iterations.counts)
        insist(xs and not op.many and not node.result.is_list)
        shape = (*(node.result.type.shape if node.result.is_tensor else ()), *xs[0].shape[-depth:])
        if op in (ops.item, ops.full):
            dtype = node.result.dtype if op is ops.full else loops.NUMBERS[node.result.type.kind]
            return low.stretched(tensors.cast(xs[0], dtype), shape)
        if op is ops.reshape:
            return _some(tensors.reshaped(xs[0], shape))
        if op is ops.reduce:
            return self._reduced(xs[0], node.attrs["fn"], node.attrs["axes"])
        if op is ops.matmul and node.result.type.shape == (1, 1):
            products = low.applied("mul", tensors.unsqueezed(xs[0], 2), xs[1])
            return self._reduced(products, "sum", [1])
        if op is ops.concat:
            return self._stack(node.attrs["axis"], xs)
        if op.decomposition and (op.elementwise or op is ops.logsumexp):
            with Builder() as builder, builder.inside(Region()) as parts:
                parts.results = [op.decomposition(*node.operands, **node.attrs)]
            return self._region(parts)[0]
        is_cheap = op.name in _ON_VECTORS or not self._speculating
        insist(op in (ops.unsqueeze, ops.detach) or (op.elementwise and is_cheap))
        return RULES[op.name](low, node, *xs)

    def _reduced(self, x: Tensor, fn: str, axes: Sequence[int]) -> Tensor:
        insist(self._looping.isdisjoint(tensors.parts(x)))
        made = _some(reductions.without_storing(self.low, x, fn, axes))
        if affine.guess(affine.product(x.shape[axis] for axis in axes)) > reductions.WRITTEN_OUT:
            self._looping.add(made)
        return made

    def _stack(self, axis: int, parts: list[Tensor]) -> Tensor:
        insist(all(part.shape[axis] == 1 for part in parts))
        shape = self.low.broadcast_shape([part.shape for part in parts])

        def element(read: Reader, at: Index) -> Expr:
            if isinstance(place := at[axis], int):
                return read(parts[place], at)
            found = read(parts[0], at)
            for number, part in enumerate(parts[1:], 1):
                found = apply("where", apply("eq", expressions.from_size(place), number), read(part, at), found)
            return found

        return Lazy(parts[0].dtype, replaced(shape, axis, len(parts)), element, parts, 1)

    def _scalar(self, node: Node, operands: list[Any]) -> Any:
        fn, kind, iterations = node.attrs["fn"], node.operands[-1].type.kind, self.iterations
        if kind is int and fn in _LINEAR:  # It might overflow, unless the counters bound it.
            insist(all(map(is_linear, operands)))
            result = _LINEAR[fn](*operands)
            insist(iterations.is_natural(result + 2**62) and iterations.is_natural(2**62 - result))
            return result
        compares_counters = kind is int and fn == "lt" and all(map(is_linear, operands))
        if compares_counters and iterations.is_natural(operator.sub(*operands)):
            return False  # As when an index is tested for counting from the end.
        if fn == "where" and operands[0] is False:
            return operands[2]
        xs, dtype = [self._tensor(x) for x in operands], loops.NUMBERS[node.result.type.kind]
        if fn in ("int", "float"):
            return tensors.cast(xs[0], dtype)
        if fn in ("minimum", "maximum"):  # Python keeps the first unless the second beats it, which NaN never does.
            beats = self.low.applied("lt", *(xs[::-1] if fn == "minimum" else xs))
            return self._either(beats, xs[1], xs[0])
        insist(fn in _FOR_ANY_NUMBER or (kind is float and fn in (*_LINEAR, "abs")))
        return self.low.applied(fn, *xs)

    def _either(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return self.low.combined(a.dtype, expressions.choice, [condition, a, b])

    def _branch(self, node: Node, condition: Tensor) -> list[Any]:
        before, was_speculating, self._speculating = self._touched, self._speculating, True
        sides, touched = [], []
        for region in node.regions:
            self._touched = set(before)
            sides.append(self._region(region))
            touched.append(self._touched)
        self._touched, self._speculating = set.intersection(*touched), was_speculating
        return [self._merged(condition, a, b) for a, b in zip(*sides, strict=True)]

    def _merged(self, condition: Tensor, a: Any, b: Any) -> Any:
        if not isinstance(a, View) or not isinstance(b, View):
            return self._either(condition, self._tensor(a), self._tensor(b))
        places = {x.written.place for x in (a, b) if x.written}
        insist(a.is_current and replace(a, written=b.written) == b and len(places) < 2)
        if a == b:
            return a
        (place,) = places
        return replace(a, written=Write(place, self._either(condition, a.element(place), b.element(place))))

    def _select(self, node: Node, x: Any, position: Any) -> Any:
        axis, own, iterations = node.attrs["axis"], node.result.rank, self.iterations
        place = iterations.inside(position, node.operands[0].type.shape[axis])
        if isinstance(x, View):
            axis = [at for at, known in enumerate(x.selected) if known is None][axis]
            x = replace(x, selected=replaced(x.selected, axis, place))
            return x.element(x.selected) if x.is_current and not own else x
        reach = self.low.broadcast_shape([x.shape[own + 1 :], iterations.reach(place)])
        x = self.low.stretched(x, (*x.shape[: own + 1], *reach))
        return tensors.view(
            x, replaced(x.shape, axis), lambda at: (*at[:axis], iterations.at(place, at[own:]), *at[axis:])
        )

    def _update(self, node: Node, view: Any, given: Any, *bounds: Any) -> View:
        shape, starts = node.result.type.shape, dict(zip(node.attrs["axes"], bounds[::3], strict=True))
        insist(isinstance(view, View) and set(view.selected) == {None} and len(starts) == len(shape))
        insist({*bounds[1::3], *bounds[2::3], *node.operands[1].type.shape} == {1})
        place, x = tuple(starts[axis] for axis in range(len(shape))), self._tensor(given)
        insist(place == tuple(map(self.iterations.inside, place, shape)))
        insist(not view.written or view.written.place == place)
        value = tensors.view(x, x.shape[len(shape) :], lambda at: (*[0] * len(shape), *at))
        if node.attrs["combine"] != "set":
            insist(view.is_current)
            combine = expressions.combination(node.attrs["combine"], x.dtype)
            value = self.low.applied(combine, view.element(place), value)
        return replace(view, written=Write(place, value))


def _some(x: Tensor | None) -> Tensor:
    insist(x)
    assert x is not None
    return x


def _is_fixed(value: Value) -> bool:
    return all(isinstance(size, int) and size > 0 for size in value.type.shape)
