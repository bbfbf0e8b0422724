"""Matrix products, `einsum`, attention and distances."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

from anabranch.errors import CaptureError
from anabranch.ir import DType, Value, ops, structure
from anabranch.torchlib import blocks as b
from anabranch.torchlib import conventions, private, storage, strides
from anabranch.torchlib.arguments import (
    alike,
    axes_of,
    axis_of,
    fixed,
    floats,
    integer,
    is_sequence,
    is_tensor,
    items,
    number,
    real,
    require,
    require_all,
    same,
    same_shape,
    surely,
)
from anabranch.torchlib.blocks import where
from anabranch.torchlib.context import MODE, only
from anabranch.torchlib.families import pointwise, random, views
from anabranch.torchlib.families.reductions import p_norm
from anabranch.torchlib.promotion import HALVES, cast, promoted
from anabranch.torchlib.registry import define


@define("matmul linalg.matmul Tensor.__matmul__")
def matmul(x: Value, other: Value) -> Value:
    require(x.rank > 0 and other.rank > 0, "both arguments to matmul need to be at least 1D")
    alike(x, other)
    left, right = b.with_rank(x, 2), other if other.rank > 1 else b.unsqueeze(other, 1)
    result = ops.matmul(left, right)
    if x.rank > 1 and other.rank > 1:
        return result
    *batch, rows, columns = result.shape
    return b.reshape(result, [*batch, *[rows] * (x.rank > 1), *[columns] * (other.rank > 1)])


define("Tensor.__rmatmul__")(lambda x, other: matmul(other, x))


def _product(x: Value, other: Value, *ranks: int) -> Value:
    require((x.rank, other.rank) == ranks, f"expected tensors of {ranks[0]} and {ranks[1]} dimensions")
    if x.rank == 3:
        require(same(x.size(0), other.size(0)), "the batches of a batched product must be of one size")
    return matmul(x, other)


define("mm")(lambda x, mat2: _product(x, mat2, 2, 2))
define("bmm")(lambda x, mat2: _product(x, mat2, 3, 3))
define("mv")(lambda x, vec: _product(x, vec, 2, 1))


@define("dot vdot")
def dot(x: Value, tensor: Any = None, *, other: Any = None) -> Value:
    y = other if tensor is None else tensor
    require(x.rank == y.rank == 1, f"1D tensors expected, but got {x.rank}D and {y.rank}D tensors")
    only(alike(x, y) is not DType.bool)
    require(same(x.size(0), y.size(0)), "inconsistent tensor size: expected the same number of elements")
    return matmul(x, y) if x.dtype in HALVES else b.fold(x * y, "sum")


@define("outer ger")
def outer(x: Value, vec2: Value) -> Value:
    require(x.rank == vec2.rank == 1, "outer: Expected 1-D arguments")
    return pointwise.mul(b.unsqueeze(x, 1), vec2)


def _accumulate(x: Value, product: Value, beta: Any, alpha: Any) -> Value:
    """`beta * x + alpha * product`. A `beta` of zero ignores even a NaN in `x`."""
    only(alike(x, product) is not DType.bool)
    beta, alpha = number(beta), number(alpha)
    x = x if x.type.shape == product.type.shape[product.rank - x.rank :] else ops.expand(x, *product.shape)
    product = product if surely(same(alpha, 1)) else product * alpha
    return product + (x if surely(same(beta, 1)) else where(same(beta, 0), 0, x * beta))


@define("addmm")
def addmm(x: Value, mat1: Value, mat2: Value, *, beta: Any = 1, alpha: Any = 1) -> Value:
    product = _product(mat1, mat2, 2, 2)
    is_plain = all(surely(same(number(factor), 1)) for factor in (alpha, beta))
    if is_plain and alike(x, product).is_half and x.type.shape == mat2.type.shape[1:]:
        return ops.linear(mat1, b.swap(mat2), x)  # It rounds only once.
    return _accumulate(x, product, beta, alpha)


@define("addmv")
def addmv(x: Value, mat: Value, vec: Value, *, beta: Any = 1, alpha: Any = 1) -> Value:
    product = _product(mat, vec, 2, 1)
    is_plain = (b.numel(mat) > 0) | same(number(beta), 0) | same_shape(x.shape, product.shape)
    require(is_plain, "for an empty matrix, addmv does not broadcast its first operand; expand it", kind=CaptureError)
    return _accumulate(x, product, beta, alpha)


@define("addr", widen=True)
def addr(x: Value, vec1: Value, vec2: Value, *, beta: Any = 1, alpha: Any = 1) -> Value:
    only(x.dtype.is_float)
    x, product = promoted(b.with_axis(x), outer(vec1, vec2))
    return _accumulate(x, product, beta, alpha)


@define("baddbmm")
def baddbmm(x: Value, batch1: Value, batch2: Value, *, beta: Any = 1, alpha: Any = 1) -> Value:
    return _accumulate(x, _product(batch1, batch2, 3, 3), beta, alpha)


@define("addbmm")
def addbmm(x: Value, batch1: Value, batch2: Value, *, beta: Any = 1, alpha: Any = 1) -> Value:
    return _accumulate(x, b.fold(_product(batch1, batch2, 3, 3), "sum", [0]), beta, alpha)


@define(f"torch.{private.GROUPED_PRODUCT}")
def grouped_mm(x: Value, mat2: Value, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Value:
    """Each run of rows times its own matrix, as in a mixture of experts. A GPU has one kernel for it."""
    only(x.device == "cpu" and (x.rank, mat2.rank) == (2, 3) and bias is None and out_dtype is None)
    only(is_tensor(offs) and offs.rank == 1 and offs.dtype is DType.int32 and x.dtype in (DType.float32, *HALVES))
    alike(x, mat2)
    require(same(x.size(1), mat2.size(1)), "contraction dimension of mat_a and mat_b must match")
    require(same(offs.size(0), mat2.size(0)), "matrix batch sizes have to match")

    def step(group: Value, start: Value, products: Value) -> list[Any]:
        end = b.minimum(ops.item(cast(b.select(offs, 0, group), DType.int64)), x.size(0))
        require(end >= start, "the offsets of the groups must not fall", kind=CaptureError)
        product = ops.matmul(b.narrow(x, 0, start, end - start), b.select(mat2, 0, group))
        return [end, ops.list_append(products, product)]

    empty = ops.list_new(item=x.type.with_shape([None, mat2.type.shape[2]]))
    end, products = structure.count_up(offs.size(0), [0, empty], step)
    rest = b.filled(x, 0, [x.size(0) - end, mat2.size(2)])  # Eager leaves these rows unset.
    return b.reshape(ops.list_cat(ops.list_append(products, rest), axis=0), [x.size(0), mat2.size(2)])


@define("nn.linear")
def linear(x: Value, weight: Value, bias: Any = None) -> Value:
    only(alike(x, weight, bias) is not DType.bool and x.rank and weight.rank in (1, 2))
    if weight.rank == 2 and bias is None:
        return ops.linear(x, weight)
    if weight.rank == 2 and bias.rank == 1 and bias.type.shape[0] != 1:
        return ops.linear(x, weight, bias)
    result = matmul(x, views.t(weight))
    return result if bias is None else result + b.expand(bias, result.shape)


@define("torch.bilinear")
def bilinear(input1: Value, input2: Value, weight: Value, bias: Any = None) -> Value:
    only(input1.rank == input2.rank > 0 and weight.rank == 3 and (bias is None or bias.rank == 1))
    fits = same_shape([*input1.shape, input2.size(-1)], [*input2.shape[:-1], *weight.shape[1:]])
    require(fits if bias is None else fits & same(bias.size(0), weight.size(0)), "bilinear(): the sizes do not match")
    require(weight.size(1) * weight.size(2) > 0, "bilinear(): an input has no features")
    result = einsum("...i,oij,...j->...o", input1, weight, input2)
    return result if bias is None else result + bias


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


@define("kron")
def kron(x: Value, other: Value) -> Value:
    rank = max(x.rank, other.rank)
    x, other = b.with_rank(x, rank), b.with_rank(other, rank)
    product = pointwise.mul(b.unsqueeze(x, *range(1, 2 * rank, 2)), b.unsqueeze(other, *range(0, 2 * rank, 2)))
    return b.reshape(product, [first * second for first, second in zip(x.shape, other.shape, strict=True)])


@define("linalg.cross", widen=True)
def linalg_cross(x: Value, other: Value, *, dim: Any = -1) -> Value:
    only(x.rank == other.rank > 0 and alike(x, other) is not DType.bool)
    axis = axis_of(dim, x.rank)
    require(
        same(x.size(axis), 3) & same(other.size(axis), 3), f"linalg.cross: inputs dimension {axis} must have length 3"
    )
    first, second = ([b.select(each, axis, at) for at in range(3)] for each in (x, other))
    return b.stack([first[at - 2] * second[at - 1] - first[at - 1] * second[at - 2] for at in range(3)], axis)


@define("cross", widen=True)
def cross(x: Value, other: Value, dim: Any = None) -> Value:
    if dim is None:
        dim = next((axis for axis in range(x.rank) if same(x.size(axis), 3)), None)
        require(dim is not None, "no dimension of size 3 in input")
    return linalg_cross(x, other, dim=dim)


@define("linalg.multi_dot")
def multi_dot(tensors: Any) -> Value:
    first, *middle, last = items(tensors)
    only(first.rank in (1, 2) and last.rank in (1, 2) and all(x.rank == 2 for x in middle))
    return functools.reduce(matmul, [*middle, last], first)


@define("torch.vander")
def vander(x: Value, N: Any = None, increasing: Any = False) -> Value:
    only(x.rank == 1)
    powers = linalg_vander(x, N=x.size(0) if N is None else N, least=0)
    return powers if increasing else ops.flip(powers, axes=(1,))


@define("linalg.vander")
def linalg_vander(x: Value, *, N: Any = None, least: int = 2) -> Value:
    only(x.dtype is not DType.bool)
    x = cast(b.with_axis(x), x.dtype if x.dtype.is_float else DType.int64)
    count = x.size(-1) if N is None else integer(N)
    require(count >= least, f"N must be at least {least}.")
    return ops.scan(where(ops.iota(count, device=x.device).eq(0), 1, b.unsqueeze(x, x.rank)), fn="prod", axis=x.rank)


@define("nn.scaled_dot_product_attention", view=True)
def scaled_dot_product_attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
) -> Value:
    floats(query, key, value)
    only(min(query.rank, key.rank, value.rank) >= (3 if enable_gqa else 2))
    masks = [] if attn_mask is None else [attn_mask]
    only(all(mask.dtype in (DType.bool, DType.float32, query.dtype) for mask in masks))
    masks = [mask if mask.dtype is DType.bool else cast(mask, query.dtype) for mask in masks]
    q, k, v = (b.with_rank(x, max(query.rank, key.rank, value.rank)) for x in (query, key, value))
    if enable_gqa:
        k, v = (_for_each_head(x, q.size(-3)) for x in (k, v))
    factor = 1 / ops.apply("sqrt", b.maximum(q.size(-1), 1)) if scale is None else real(scale)

    def attend(causal: bool) -> Value:
        only(not (causal and masks) or isinstance(is_causal, Value) or q.rank == 4)
        return ops.attention(q, k, v, factor, *masks, causal=causal)

    def attend_plainly() -> Value:
        result = b.either(is_causal, lambda: attend(True), lambda: attend(False))
        trained = [mask for mask in masks if mask.dtype.is_float and MODE.get().grad]
        return b.either(
            _may_be_fused(query, key, value, attn_mask, enable_gqa),
            lambda: ops.arranged(result, query, key, value, *trained, rule="attention"),
            lambda: result,
        )

    def attend_with_dropout() -> Value:
        scores = ops.matmul(q, b.swap(k)) * factor
        visible = (b.positions(scores, q.rank - 1) <= b.positions(scores, q.rank - 2)) | ops.apply("not", is_causal)
        for mask in [*masks, visible]:
            scores = where(mask, scores, scores - math.inf) if mask.dtype is DType.bool else scores + mask
        blind = b.fold(scores.eq(-math.inf), "all", [q.rank - 1], True)
        weights = where(blind, 0, ops.softmax(where(blind, 0, scores), axis=q.rank - 1, log=False))
        return ops.matmul(random.dropout(weights, dropout_p, True), v)

    return b.either(real(dropout_p) > 0, attend_with_dropout, attend_plainly)


def _may_be_fused(query: Value, key: Value, value: Value, mask: Any, enable_gqa: Any) -> Any:
    """Whether the sizes suit eager's fused kernel, whose result lies like the query. That of the other is row-major."""
    if any(x.rank != 4 for x in (query, key, value)) or (mask is not None and mask.rank not in (2, 4)):
        return False
    fits: Any = True
    for x, axis in itertools.product((key, value), (0, 3)):
        fits = fits & same(x.size(axis), query.size(axis))
    has_heads = same(key.size(1), query.size(1))
    if conventions.attention_fuses_one_shared_head():
        has_heads = has_heads | same(key.size(1), 1)
    return fits if enable_gqa else fits & has_heads & same(key.size(1), value.size(1))


def _for_each_head(x: Value, heads: Any) -> Value:
    """Keys or values, with each of their heads repeated for the queries that share it."""
    if surely(same(x.size(-3), heads)):
        return x
    *batch, groups, length, width = x.shape
    share = heads // b.maximum(groups, 1)
    require(same(share * groups, heads), "Number of heads in key and value must divide the number of heads in query")
    wide = b.expand(b.unsqueeze(x, x.rank - 2), [*batch, groups, share, length, width])
    return b.reshape(wide, [*batch, heads, length, width])


def _distance(gaps: Value, p: Any) -> Value:
    """Points with no coordinates are at a distance of zero, even by the norm that takes a maximum."""
    last = gaps.rank - 1
    return p_norm(gaps if surely(real(p) < math.inf) else b.pad(gaps, {last: (0, 1)}), p, (last,))


@define("torch.cdist", widen=True)
def cdist(x1: Value, x2: Value, p: Any = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary") -> Value:
    floats(x1, x2)
    require(x1.rank >= 2 and x2.rank >= 2, "cdist only supports at least 2D tensors")
    require(same(x1.size(-1), x2.size(-1)), "X1 and X2 must have the same number of columns.")
    require(real(p) >= 0, "cdist only supports non-negative p values")
    by_product = {
        "use_mm_for_euclid_dist_if_necessary": (x1.size(-2) > 25) | (x2.size(-2) > 25),
        "use_mm_for_euclid_dist": True,
        "donot_use_mm_for_euclid_dist": False,
    }[compute_mode]

    def direct() -> Value:
        gaps = b.unsqueeze(x1, x1.rank - 1) - b.unsqueeze(x2, x2.rank - 2)
        return _distance(gaps, p)

    def expanded() -> Value:
        first, second = (b.fold(x * x, "sum", [x.rank - 1], True) for x in (x1, x2))
        return b.safe_sqrt(b.clip(first + b.swap(second) - 2 * ops.matmul(x1, b.swap(x2)), 0))

    return b.either(same(real(p), 2) & by_product, expanded, direct)


@define("torch.pdist")
def pdist(x: Value, p: Any = 2) -> Value:
    floats(x)
    require(x.rank == 2 and real(p) >= 0, "pdist only supports 2D tensors and non-negative p values")
    rows = ops.iota(x.size(0), device=x.device)
    first, second = b.true_places(b.unsqueeze(rows, 1) < rows)
    return _distance(b.lookup(x, first) - b.lookup(x, second), p)


@define("torch.pairwise_distance", widen=True)
def pairwise_distance(x1: Value, x2: Value, p: Any = 2.0, eps: Any = 1e-6, keepdim: Any = False) -> Value:
    gaps = pointwise.add(pointwise.sub(x1, x2), real(eps))
    return p_norm(gaps, p, axes_of(-1, gaps.rank), keepdim)


@define("torch.cosine_similarity", widen=True)
def cosine_similarity(x1: Value, x2: Value, dim: Any = 1, eps: Any = 1e-8) -> Value:
    floats(*(pair := b.broadcast(*promoted(x1, x2))))
    axes, units = axes_of(dim, pair[0].rank), []
    for x in pair:
        size = p_norm(x, 2, axes, True)
        raised = where(size < real(eps), real(eps) - size, 0)
        units.append(x / (size + ops.detach(raised)))  # Eager's gradient ignores the floor.
    return b.fold(units[0] * units[1], "sum", axes)


def _observation_weights(x: Value, weights: Value, name: str, is_whole: bool) -> Value:
    fits = weights.rank <= 1 and (weights.dtype.is_integer if is_whole else weights.dtype.is_float)
    require(fits and same(b.numel(weights), x.size(1)), f"cov(): {name} needs one fitting number for each observation")
    require_all(weights >= 0, f"cov(): {name} cannot be negative")
    return b.reshape(cast(weights, x.dtype), [x.size(1)])


@define("cov", widen=True)
def cov(x: Value, *, correction: Any = 1, fweights: Any = None, aweights: Any = None) -> Value:
    only(x.rank <= 2 and x.dtype.is_float and (aweights is None or aweights.dtype is x.dtype))
    x, correction = b.with_rank(x, 2), integer(correction)
    if fweights is None and aweights is None:
        centred = x - b.average(x, [1], True)
        return views.squeeze(ops.matmul(centred, b.swap(centred)) / b.maximum(x.size(1) - correction, 0))
    shares: Any = 1 if aweights is None else _observation_weights(x, aweights, "aweights", False)
    weights = shares if fweights is None else shares * _observation_weights(x, fweights, "fweights", True)
    total = b.fold(weights, "sum")
    require(ops.item(total.ne(0)), "cov(): weights sum to zero, can't be normalized")
    centred = x - b.fold(x * weights, "sum", [1], True) / total
    freedom = total - (correction if aweights is None else correction * b.fold(weights * shares, "sum") / total)
    return views.squeeze(ops.matmul(centred, b.swap(centred * weights)) / where(freedom <= 0, 0, freedom))


@define("corrcoef", widen=True)
def corrcoef(x: Value) -> Value:
    moments = cov(x)
    if not moments.rank:
        return moments / moments
    deviations = ops.sqrt(views.diagonal_of(moments, 0, 0, 1))
    return b.clip(moments / b.unsqueeze(deviations, 1) / deviations, -1, 1)
