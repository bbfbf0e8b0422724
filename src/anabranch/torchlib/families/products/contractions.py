"""`einsum`, and the products that are written with it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from anabranch.ir import DType, Value, ops
from anabranch.torchlib import blocks as b
from anabranch.torchlib import storage, strides
from anabranch.torchlib.arguments import (
    alike,
    axes_of,
    axis_of,
    fixed,
    floats,
    is_sequence,
    is_tensor,
    items,
    require,
    same,
    same_shape,
)
from anabranch.torchlib.context import MODE, only
from anabranch.torchlib.families import pointwise, views
from anabranch.torchlib.families.products.matrices import dot
from anabranch.torchlib.registry import define

Labelled = tuple[Value, list[Hashable]]  # A tensor, and a label for each of its axes.


def _arranged(x: Value, labels: list[Hashable], order: Sequence[Hashable]) -> Value:
    return b.permute(x, [labels.index(label) for label in order])


def _aligned(x: Value, labels: list[Hashable], order: Sequence[Hashable]) -> Value:
    """With an axis for each label of the order, so that it broadcasts."""
    x = _arranged(x, labels, [label for label in order if label in labels])
    return b.unsqueeze(x, *(axis for axis, label in enumerate(order) if label not in labels))


def _only(operand: Labelled, wanted: set[Hashable]) -> Labelled:
    """Take the diagonals of repeated labels, and sum over those that are not wanted."""
    x, labels = operand
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first, second = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        require(same(x.size(first), x.size(second)), "einsum(): a repeated subscript has sizes that don't match")
        x = views.diagonal_of(x, 0, first, second)
        labels = [label for axis, label in enumerate(labels) if axis not in (first, second)] + repeated[:1]
    summed = [axis for axis, label in enumerate(labels) if label not in wanted]
    return b.fold(x, "sum", summed), [label for label in labels if label in wanted]


def _contract(left: Labelled, right: Labelled, wanted: set[Hashable]) -> Labelled:
    (x, ours), (y, theirs) = _only(left, wanted | set(right[1])), _only(right, wanted | set(left[1]))
    batch = [label for label in ours if label in theirs and label in wanted]
    inner = [label for label in ours if label in theirs and label not in wanted]
    rows, columns = [label for label in ours if label not in theirs], [label for label in theirs if label not in ours]
    x, y = _arranged(x, ours, batch + rows + inner), _arranged(y, theirs, batch + inner + columns)
    split, lead = len(batch) + len(rows), len(batch)
    height, width = x.shape[lead:split], y.shape[lead + len(inner) :]
    if not inner:
        product = b.unsqueeze(x, *range(split, split + len(width))) * b.unsqueeze(y, *range(lead, split))
        return product, batch + rows + columns
    depth = b.broadcast_shape(x.shape[split:], y.shape[lead : lead + len(inner)])
    x = b.reshape(b.expand(x, [*x.shape[:split], *depth]), [*x.shape[:lead], ops.product(height), ops.product(depth)])
    y = b.reshape(
        b.expand(y, [*y.shape[:lead], *depth, *width]), [*y.shape[:lead], ops.product(depth), ops.product(width)]
    )
    result = ops.matmul(x, y)
    return b.reshape(result, [*result.shape[:lead], *height, *width]), batch + rows + columns


def _labels(term: str, spare: int) -> list[Hashable]:
    """The axes under an ellipsis are labelled by their distance from its end, as they broadcast."""
    before, dots, after = term.partition("...")
    require(all(letter.isascii() and letter.isalpha() for letter in before + after), "einsum(): invalid subscript")
    return [*before, *(range(spare, 0, -1) if dots else ()), *after]


@define("torch.einsum", view=True, is_new=True)
def einsum(equation: str, *operands: Any) -> Value:
    only(isinstance(equation, str))  # The other form gives each operand a list of numbers.
    tensors = items(operands[0]) if len(operands) == 1 and is_sequence(operands[0]) else list(operands)
    sources, arrow, target = equation.replace(" ", "").partition("->")
    terms = sources.split(",")
    only(len(terms) == len(tensors) and len({x.dtype for x in tensors}) == 1 and not MODE.get().autocast)
    labelled = [(x, _labels(term, x.rank - len(term) + 3)) for x, term in zip(tensors, terms, strict=True)]
    require(
        all(x.rank == len(labels) for x, labels in labelled), "einsum(): the subscripts do not match the dimensions"
    )
    used = [label for _, labels in labelled for label in labels]
    if not arrow:
        target = "..." + "".join(sorted(label for label in used if isinstance(label, str) and used.count(label) == 1))
    output = _labels(target, max((label for label in used if isinstance(label, int)), default=0))
    require(len(set(output)) == len(output) and set(output) <= set(used), "einsum(): invalid output subscripts")
    sums_alone = any(sum(label in labels for _, labels in labelled) == 1 for label in {*used} - {*output})
    dtype = tensors[0].dtype
    only(not sums_alone or dtype.is_float or dtype.is_complex or dtype is DType.int64)  # Such a sum widens others.
    result, order = labelled[0], [*output, *sorted({*used} - {*output}, key=str)]
    for place in range(1, len(labelled) - 1):  # From left to right, as in eager without `opt_einsum`.
        later = {*output, *(label for _, labels in labelled[place + 1 :] for label in labels)}
        kept = [label for label in order if label in later and label in (*result[1], *labelled[place][1])]
        result = _of_pair(result, labelled[place], kept, order), kept
    return _of_pair(result, labelled[-1], output, order) if len(labelled) > 1 else _of_one(result, output)


def _of_one(operand: Labelled, output: list[Hashable]) -> Value:
    given, labels = operand
    if len(set(labels)) < len(labels) and set(output) == set(labels):  # A diagonal, which is a view.
        return ops.gather_view(given, _arranged(*_only((views.places_of(given), labels), set(output)), output))
    x = _arranged(*_only(operand, set(output)), output)
    return x if storage.root(x) is storage.root(given) else storage.copy(x)


def _reduced(operand: Labelled, output: list[Hashable], order: list[Hashable]) -> Value:
    """Eager puts the axes in order before it sums, which decides the strides of the sum."""
    x, labels = _only(operand, set(operand[1]))
    ordered = [label for label in order if label in labels]
    return _aligned(*_only((_arranged(x, labels, ordered), ordered), set(output)), output)


def _of_pair(left: Labelled, right: Labelled, output: list[Hashable], order: list[Hashable]) -> Value:
    """`order` has all labels of the equation, with those of its result first."""
    inner = set(left[1]).intersection(right[1]) - set(output)
    if not inner:
        return _reduced(left, output, order) * _reduced(right, output, order)
    x = _arranged(*_only(_contract(left, right, set(output)), set(output)), output)
    last = [label for label in order if label not in inner and not (label in left[1] and label in right[1])]
    return _as_product(x, left[1], right[1], output, may_swap=bool(last) and last[-1] in output)


def _as_product(x: Value, left: Any, right: Any, output: Any, may_swap: bool) -> Value:
    """Eager's `einsum` permutes a batched product. It swaps the factors if that puts their longer axes in order.

    It counts an axis that neither factor has, or has any longer, among the columns.
    """
    batch, rows, columns = (
        [axis for axis, label in enumerate(output) if (label in left, label in right) == sides]
        for sides in ((True, True), (True, False), (False, True))
    )
    swaps: Any = may_swap and bool(rows and columns) and columns[-1] < rows[-1]
    for axis in rows if swaps else ():
        swaps &= axis > columns[-1] or same(x.size(axis), 1)
    return b.either(
        swaps,
        lambda: strides.in_order(x, [*batch, *columns, *rows]),
        lambda: strides.in_order(x, [*batch, *rows, *columns]),
    )


@define("torch.tensordot")
def tensordot(a: Value, b: Value, dims: Any = 2) -> Value:
    alike(a, b)
    if is_sequence(dims):
        ours, theirs = (axes_of(part, x.rank) for part, x in zip(items(dims), (a, b), strict=True))
    else:
        only(not is_tensor(dims) and 0 <= (count := fixed(dims)) <= min(a.rank, b.rank))
        ours, theirs = tuple(range(a.rank - count, a.rank)), tuple(range(count))
    shared = dict(zip(theirs, ours, strict=True))
    left: list[Hashable] = list(range(a.rank))
    right: list[Hashable] = [shared.get(axis, a.rank + axis) for axis in range(b.rank)]
    return _contract((a, left), (b, right), {*left, *right} - set(ours))[0]


@define("inner")
def inner(x: Value, other: Value) -> Value:
    if not x.rank or not other.rank:
        return pointwise.mul(x, other)
    require(same(x.size(-1), other.size(-1)), "inner() the last dimension must match on both input tensors")
    return tensordot(x, other, ([-1], [-1]))


@define("linalg.vecdot", widen=True)
def vecdot(x: Value, y: Value, *, dim: Any = -1) -> Value:
    floats(x, y)
    if x.rank == y.rank == 1:
        axis_of(dim, 1)
        return dot(x, y)
    product = x * y
    return b.fold(product, "sum", axes_of(dim, product.rank))


@define("torch.bilinear")
def bilinear(input1: Value, input2: Value, weight: Value, bias: Any = None) -> Value:
    only(input1.rank == input2.rank > 0 and weight.rank == 3 and (bias is None or bias.rank == 1))
    fits = same_shape([*input1.shape, input2.size(-1)], [*input2.shape[:-1], *weight.shape[1:]])
    require(fits if bias is None else fits & same(bias.size(0), weight.size(0)), "bilinear(): the sizes do not match")
    require(weight.size(1) * weight.size(2) > 0, "bilinear(): an input has no features")
    result = einsum("...i,oij,...j->...o", input1, weight, input2)
    return result if bias is None else result + bias
