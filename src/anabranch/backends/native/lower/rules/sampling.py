"""Bilinear sampling and its gradients, as calls of the runtime."""

from __future__ import annotations

from collections.abc import Sequence

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Size, affine, routines
from anabranch.backends.native.lower import tensors
from anabranch.backends.native.lower.context import Lowering, rule
from anabranch.backends.native.lower.rules.products import library_call
from anabranch.backends.native.lower.tensors import Tensor
from anabranch.ir import Node
from anabranch.ir.sizes import hint

_MANY_CHANNELS = 8
_PIXELS_PER_POINT = 8  # Fewer points than this allows do not pay for a transposed copy of the image.


def _sample(low: Lowering, node: Node, shape: Sequence[Size], points: Sequence[Tensor], **given: Tensor) -> Tensor:
    """For images of this shape, make whichever of the image, its values and their slopes is the first not given."""
    batch, channels, height, width = shape
    shapes = {"image": shape, "values": (batch, channels, *points[0].shape[1:])}
    wanted = [(x, (batch, *points[0].shape[1:])) for x in points] + [(x, shapes[name]) for name, x in given.items()]
    for x, sizes in wanted:
        for have, want in zip(x.shape, sizes, strict=True):
            low.require_equal(have, want, "a size of {} does not match the {} of the points or the images")
    count = affine.product(points[0].shape[1:])
    is_dense = _PIXELS_PER_POINT * affine.guess(count) >= affine.guess(height * width)
    by_pixels = is_dense and (hint(node.operands[0].type.shape[1]) or 0) >= _MANY_CHANNELS
    order = (0, 2, 3, 1) if by_pixels else (0, 1, 2, 3)
    operands = {name: low.dense(tensors.permuted(x, order)) for name, x in given.items()}
    operands |= {"rows": low.dense(points[0]), "columns": low.dense(points[1])}
    name = next((name for name in shapes if name not in given), "slopes")
    sizes = [shapes[name][axis] for axis in order] if name in shapes else [2, *points[0].shape]
    made = operands[name] = low.empty(points[0].dtype, sizes)
    fields = {"batch": batch, "channels": channels, "height": height, "width": width, "points": count}
    record = loops.Record(
        "sampling", {**fields, "by_pixels": int(by_pixels)} | {n: x.pointer for n, x in operands.items()}
    )
    library_call(low, routines.sampling(node.op.name), [record], made, affine.guess(batch * count * channels))
    return tensors.permuted(made, [order.index(axis) for axis in range(4)]) if name in shapes else made


@rule("bilinear")
def _bilinear(low: Lowering, node: Node, x: Tensor, *points: Tensor) -> Tensor:
    return _sample(low, node, x.shape, points, image=x)


@rule("bilinear_transpose")
def _transpose(low: Lowering, node: Node, g: Tensor, rows: Tensor, columns: Tensor, *space: Size) -> Tensor:
    return _sample(low, node, (*g.shape[:2], *low.shape(node, space)), (rows, columns), values=g)


@rule("bilinear_slopes")
def _slopes(low: Lowering, node: Node, g: Tensor, x: Tensor, *points: Tensor) -> Tensor:
    return _sample(low, node, x.shape, points, image=x, values=g)
