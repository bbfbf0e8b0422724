"""Views, indexing, and updates, which happen in place when nothing else holds the memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Expr, Size, Var, affine, apply, expressions, routines
from anabranch.backends.native.lower import layout, tensors
from anabranch.backends.native.lower.context import Lowering, rule
from anabranch.backends.native.lower.tensors import Index, Lazy, Reader, Stored, Tensor
from anabranch.ir import DType, Node, ops
from anabranch.ir.ops.movement import INDEX_ERRORS, replaced
from anabranch.passes import masked_updates

Window = Callable[[Tensor], Tensor]
_FEW_ENDS, _WORTH_ORDERING, _QUICK_TO_TRANSPOSE = 4, 1 << 12, 1 << 16
OUT_OF_BOUNDS = "index {} is out of bounds for dimension {} with size {}"


def reshape(low: Lowering, x: Tensor, shape: Sequence[Size]) -> Tensor:
    made = tensors.reshaped(x, shape) or tensors.reshaped(low.dense(x), shape)
    assert made is not None
    return made


@rule("reshape")
def _reshape(low: Lowering, node: Node, x: Tensor, *shape: Size) -> Tensor:
    low.shape(node, shape)
    if node.fallible and affine.product(shape) != affine.product(x.shape):
        message = f"shape '[{', '.join(['{}'] * len(shape))}]' is invalid for input of size {{}}"
        condition = apply("eq", expressions.saturating_product(shape), expressions.saturating_product(x.shape))
        low.require(condition, RuntimeError, message, *shape, affine.product(x.shape))
    return reshape(low, x, shape)


@rule("permute")
def _permute(low: Lowering, node: Node, x: Tensor) -> Tensor:
    return tensors.permuted(x, node.attrs["dims"])


@rule("unsqueeze")
def _unsqueeze(low: Lowering, node: Node, x: Tensor) -> Tensor:
    return tensors.unsqueezed(x, node.attrs["axis"])


@rule("expand")
def _expand(low: Lowering, node: Node, x: Tensor, *shape: Size) -> Tensor:
    return low.stretched(x, low.shape(node, shape), node.fallible)


@rule("select")
def _select(low: Lowering, node: Node, x: Tensor, position: Size) -> Tensor:
    axis = node.attrs["axis"]
    length = x.shape[axis]
    place = low.wrapped(position, length)
    if node.fallible:
        low.require(apply("inside", place, length), IndexError, OUT_OF_BOUNDS, position, axis, length)
    if isinstance(x, Stored) and _picks_columns(low, x, axis, place):
        columns = low.invariants.transposed(x, 1 - axis)
        x = low.invariants.fill(x, columns) if columns else x
    return tensors.view(x, replaced(x.shape, axis), lambda at: (*at[:axis], place, *at[axis:]))


def _picks_columns(low: Lowering, x: Stored, axis: int, place: Size) -> bool:
    """Whether a loop may well read each long column of a matrix that is quick to transpose."""
    is_small = len(x.shape) == 2 and affine.guess(affine.product(x.shape)) <= _QUICK_TO_TRANSPOSE
    return is_small and not isinstance(place, int) and affine.guess(x.shape[1 - axis]) >= 2 * low.target.lanes


def _window_fits(start: Size, count: Size, step: Size, length: Size) -> Expr:
    if count == step == 1:
        return apply("inside", start, length)
    ends = apply("le", 0, start), expressions.natural(length - 1 - start - (count - 1) * step)
    inside = expressions.all_of(apply("lt", 0, count), *ends)
    return expressions.all_of(apply("lt", 0, step), expressions.any_of(apply("eq", count, 0), inside))


def _window(low: Lowering, node: Node, shape: Index, bounds: Sequence[Size]) -> Window:
    """Check a window of tensors of some shape, and give the function that takes it."""
    starts: list[Size] = [0] * len(shape)
    steps: list[Size] = [1] * len(shape)
    counts = list(shape)
    for place, axis in enumerate(node.attrs["axes"]):
        start, count, step = starts[axis], counts[axis], steps[axis] = bounds[3 * place : 3 * place + 3]
        if node.fallible and (start, count, step) != (0, shape[axis], 1):
            error = RuntimeError, "{} elements from {} in steps of {} do not fit in {}", count, start, step, shape[axis]
            low.require(_window_fits(start, count, step, shape[axis]), *error)
    return lambda x: tensors.view(x, counts, lambda at: [a + i * s for a, i, s in zip(starts, at, steps, strict=True)])


@rule("slice")
def _slice(low: Lowering, node: Node, x: Tensor, *bounds: Size) -> Tensor:
    return _window(low, node, x.shape, bounds)(x)


@rule("flip")
def _flip(low: Lowering, node: Node, x: Tensor) -> Tensor:
    axes = node.attrs["axes"]
    return tensors.view(x, x.shape, lambda at: [x.shape[a] - 1 - i if a in axes else i for a, i in enumerate(at)])


def take_from_list(low: Lowering, node: Node) -> None:
    """Where an item is changed and put back, a list that nobody else holds lets go of it first."""
    getter = node.operands[0].node
    if getter is None or getter.op is not ops.list_get:
        return
    for setter in low.uses.readers.get(node.result, ()):
        if setter.op is ops.list_set and setter.operands == [*getter.operands, node.result]:
            items, made = low.values[getter.operands[0]], low.buffer(None)
            low.add(loops.Assign([(loops.Own(made), loops.Take(items))]))
            low.add(loops.Call(routines.LIST_VACATE, [loops.Borrow(made), low.facts["place", getter]]))
            low.facts["vacated", setter] = made
            return


def _writable(low: Lowering, node: Node, base: Tensor, *others: Tensor) -> tuple[Stored, list[Tensor]]:
    """Memory with the elements of `base` that may be changed, and forms of the others that this does not disturb."""
    base = tensors.current(base)
    if isinstance(base, Stored) and base.is_dense and base.buffer.owned:
        low.free_for_writing(node.operands[0])
        others = tuple(low.copies(x)[0] if tensors.reads(x, base.buffer) else x for x in others)
        low.release_store(node)
        take_from_list(low, node)
    return low.writable(base), list(others)


def _is_stencil(low: Lowering, base: Tensor, value: Tensor, bounds: Sequence[Size]) -> bool:
    """Whether most of a tensor is replaced by something computed from it. In place, that would take two passes."""
    whole, part = affine.product(base.shape), affine.product(value.shape)
    if not (isinstance(whole, int) and isinstance(part, int) and isinstance(base, Stored) and 4 * part > 3 * whole):
        return False
    read = {x.buffer for x in tensors.parts(value) if isinstance(x, Stored)}
    is_plain = all(isinstance(bound, int) for bound in bounds) and set(bounds[2::3]) == {1}
    return is_plain and base.buffer in read.union(*(low.origins.get(buffer, ()) for buffer in read))


def _with_border(low: Lowering, node: Node, base: Tensor, value: Tensor, bounds: Sequence[Size]) -> Stored:
    """A new tensor with `value` in the window, and the elements of `base` around it.

    A few elements at the ends of each row are copied with that row, by the thread whose cache has it.
    """
    made, last = low.empty(base.dtype, base.shape), len(base.shape) - 1
    low.add(loops.Alloc(allocates=[made.buffer]))
    window = {
        axis: (start, count) for axis, start, count in zip(node.attrs["axes"], bounds[::3], bounds[1::3], strict=True)
    }
    starts = [window.get(axis, (0,))[0] for axis in range(last + 1)]
    ends: list[int] = []
    if affine.product(value.shape[:-1]) != 1 and affine.guess(base.shape[last] - value.shape[last]) <= _FEW_ENDS:
        first, count, length = map(affine.guess, (*window.pop(last, (0, base.shape[last])), base.shape[last]))
        ends = [*range(first), *range(first + count, length)]
    for strip in tensors.border(base.shape, ((axis, *window[axis]) for axis in sorted(window))):
        low.write(tensors.window(made, *strip), tensors.window(base, *strip))

    def build(read: Reader, at: Index) -> list[loops.Output]:
        inside = tuple(start + place for start, place in zip(starts, at, strict=True))
        places = [(*inside[:-1], end) for end in ends]
        copies = (loops.Store(made.buffer, made.address(place), read(base, place)) for place in places)
        return [*copies, loops.Store(made.buffer, made.address(inside), read(value, at))]

    low.launch(value.shape, build)
    return made


def _reads_only_its_place(target: Tensor, value: Tensor) -> bool:
    """Whether each new element of a window takes no other element of that memory than the one that it replaces."""
    if not (isinstance(target, Stored) and isinstance(tensors.current(value), Lazy) and target.buffer.owned):
        return False
    read, at = Reader(), [axis.size for axis in tensors.kernel_axes(len(target.shape))]
    loads = {node for node in expressions.walk([read(value, at)]) if node.detail is target.buffer}
    return value.cost < tensors.REDUCTION and loads == {read(target, at)}


def _changed_in_place(low: Lowering, node: Node, base: Tensor, value: Tensor, window: Window) -> Stored:
    made, _ = _writable(low, node, base)
    old, new = window(base), window(made)

    def element(read: Reader, at: Index) -> Expr:
        return expressions.substitute(read(value, at), {read(old, at): read(new, at)})

    low.write(new, Lazy(value.dtype, value.shape, element, [value]), remember=False)
    return made


@rule("update")
def _update(low: Lowering, node: Node, base: Tensor, value: Tensor, *bounds: Size) -> Tensor:
    window = _window(low, node, base.shape, bounds)
    shape = window(base).shape
    stretched = low.stretched(value, shape, node.fallible)
    if shape == base.shape and node.attrs["combine"] == "set":
        return stretched
    if node.attrs["combine"] == "set" and _is_stencil(low, base, stretched, bounds):
        return _with_border(low, node, base, stretched, bounds)
    if node.attrs["combine"] == "set" and _reads_only_its_place(window(base), stretched):
        return _changed_in_place(low, node, base, stretched, window)
    made, (value,) = _writable(low, node, base, value)
    low.write(window(made), low.stretched(value, shape), node.attrs["combine"])
    return made


def _extremes(low: Lowering, index: Tensor) -> tuple[Size, Size]:
    """The least and the greatest of some indices, if there are any."""
    if 0 in index.shape:
        return 0, -1
    if affine.product(index.shape) == 1:
        return (only := expressions.as_size(low.single(index))), only
    if (form := tensors.as_affine(index)) is None:
        if ("bounds", index) not in low.known:
            low.known["bounds", index] = tuple(map(expressions.as_size, low.fold(index, "min", "max")))
        return low.known["bounds", index]
    first, steps = form
    falls = [min(step, 0) if isinstance(step, int) else low.integer(apply("minimum", step, 0)) for step in steps]
    rises = [max(step, 0) if isinstance(step, int) else low.integer(apply("maximum", step, 0)) for step in steps]
    lasts = [size - 1 for size in index.shape]
    return first + affine.dot(falls, lasts), first + affine.dot(rises, lasts)


def _checked_indices(low: Lowering, node: Node, shape: Index, indices: Sequence[Tensor]) -> tuple[Index, list[Tensor]]:
    """The shape that indices broadcast to, and the indices, all in range and none negative."""
    kind, wrap = INDEX_ERRORS[node.attrs["error"]], node.attrs["wrap"]
    common = low.broadcast_shape([index.shape for index in indices], kind)
    checked = []
    for axis, (index, length) in enumerate(zip(indices, shape, strict=False)):
        index, limit = low.at_most(index, tensors.CHEAP), expressions.from_size(length)
        is_single, value = affine.product(index.shape) == 1, node.operands[axis - len(indices)]
        if not is_single and masked_updates.is_in_range(value, node.operands[0].type.shape[axis]):
            checked.append(index)
            continue
        (lowest, highest), floor = _extremes(low, index), -length if wrap else 0
        may_be_empty = not isinstance(affine.product(common), int) or 0 in common
        nothing = [apply("eq", expressions.saturating_product(common), 0)] * may_be_empty
        is_affine = not is_single and tensors.as_affine(index) is not None  # Then the extremes may pass 64 bits.
        for end, margin, test in (
            (lowest, lowest - floor, apply("le", floor, lowest)),
            (highest, length - 1 - highest, apply("lt", highest, length)),
        ):
            if not low.ranges.is_natural(margin):
                fits = expressions.natural(margin) if is_affine else test
                low.require(expressions.any_of(fits, *nothing), kind, OUT_OF_BOUNDS, end, axis, length)
        if is_single:
            index = tensors.filled(expressions.from_size(low.wrapped(lowest, length) if wrap else lowest), index.shape)
        elif wrap and not low.ranges.is_natural(lowest):
            index = tensors.mapped(DType.int64, lambda i, n=limit: _from_the_end(i, n), [index])
        checked.append(index)
    return common, checked


def _from_the_end(index: Expr, length: Expr) -> Expr:
    only_counts = all(isinstance(atom, Var) and atom.role is loops.Role.AXIS for atom in affine.atoms(index.address))
    if index.kind == "index" and only_counts and all(scale > 0 for _, scale in affine.terms(index.address)):
        return index
    return apply("where", apply("lt", index, 0), apply("add", index, length), index)


def _picker(low: Lowering, common: Index, indices: Sequence[Tensor]) -> Callable[[Reader, Index], Index]:
    stretched, rank = [low.stretched(index, common) for index in indices], len(common)
    return lambda read, at: (*(expressions.as_size(read(index, at[:rank])) for index in stretched), *at[rank:])


@rule("index")
def _index(low: Lowering, node: Node, x: Tensor, *indices: Tensor) -> Tensor:
    common, checked = _checked_indices(low, node, x.shape, indices)
    shape, pick = (*common, *x.shape[len(indices) :]), _picker(low, common, checked)
    if affine.product(common) == 1:
        return tensors.view(x, shape, lambda at: pick(Reader(), at))
    x = low.at_most(x, tensors.CHEAP)
    if all(map(tensors.as_affine, checked)):
        return tensors.view(x, shape, lambda at: pick(Reader(), at))
    return Lazy(x.dtype, shape, lambda read, at: read(x, pick(read, at)), [x, *checked], 1)


def _order_for_scatter(base: Tensor, value: Tensor, indexed: int) -> list[int]:
    """The axes of the result in memory, from the outermost. It lies as the base does, or else as the value."""
    base, axes = tensors.current(base), list(range(len(base.shape)))
    if indexed == len(axes) or affine.guess(affine.product(value.shape)) < _WORTH_ORDERING:
        return axes
    if isinstance(base, Stored):
        order = sorted(axes, key=lambda axis: -affine.guess(base.strides[axis]))
        moved = tensors.permuted(base, order)
        return order if not base.is_dense and isinstance(moved, Stored) and moved.is_dense else axes
    steps, common = layout.steps_in_memory(value), len(value.shape) - len(axes) + indexed
    step_of = dict(zip(axes[indexed:], steps[common:], strict=True))
    outer = [axis for axis in step_of if step_of[axis] > max(steps[:common], default=0) > 0]
    return [*sorted(outer, key=lambda axis: -step_of[axis]), *(axis for axis in axes if axis not in outer)]


@rule("index_put")
def _index_put(low: Lowering, node: Node, base: Tensor, value: Tensor, *indices: Tensor) -> Tensor:
    common = low.broadcast_shape([index.shape for index in indices], INDEX_ERRORS[node.attrs["error"]])
    shape, indexed = (*common, *base.shape[len(indices) :]), len(indices)
    order = _order_for_scatter(base, low.stretched(value, shape, check=True), indexed)
    checked = _checked_indices(low, node, base.shape, indices)[1]
    is_moved = order != sorted(order)
    memory, (value, *checked) = _writable(
        low, node, tensors.permuted(base, order) if is_moved else base, value, *checked
    )
    made = tensors.permuted(memory, [order.index(axis) for axis in range(len(order))]) if is_moved else memory
    assert isinstance(made, Stored)
    value, pick = low.stretched(value, shape), _picker(low, common, checked)
    # The loops follow the memory. Those over the indices keep their order, which decides among equal places.
    outer = [axis - indexed + len(common) for axis in itertools.takewhile(lambda axis: axis >= indexed, order)]
    nest = [*outer, *(axis for axis in range(len(shape)) if axis not in outer)]

    def build(read: Reader, counters: Index) -> list[loops.Output]:
        at = tuple(counters[nest.index(axis)] for axis in range(len(shape)))
        place = pick(read, at)
        store = loops.Store(made.buffer, made.address(place), read(value, at), node.attrs["combine"], is_scattered=True)
        store.apart = frozenset().union(*(expressions.axes_of(counter) for counter in at if counter in place))
        return [store]

    if 0 not in shape:
        low.launch([shape[axis] for axis in nest], build)
    return made


@rule("nonzero")
def _nonzero(low: Lowering, node: Node, x: Tensor) -> Tensor:
    mask, ((made,), places) = low.dense(x), low.places_for(node.results)
    arguments = mask.pointer, len(x.shape), loops.Record("size", [*x.shape, 0]), loops.Results(places)
    low.add(loops.Call(routines.NONZERO, arguments, is_timed=True, cost=affine.guess(affine.product(x.shape))))
    return made
