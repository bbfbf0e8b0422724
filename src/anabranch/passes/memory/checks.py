"""The errors that eager raises because of how tensors lie in memory, and the like refusals, as checks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from anabranch.errors import CaptureError
from anabranch.ir import Node, Value, ops, structure
from anabranch.passes.memory.aliases import MARKS, Aliases
from anabranch.passes.memory.heap import BAD_VIEW, Reference
from anabranch.passes.memory.refusals import refusal
from anabranch.passes.memory.strides.layouts import only_splits
from anabranch.passes.memory.strides.strided import Strided, equal

Locate = Callable[[Value], Strided]  # Where a tensor of the source lies in its storage.

# Eager's layout of what these make is certain enough to refuse a `view` by.
_PLAIN = {ops.clone, ops.matmul, ops.linear, ops.constant, ops.iota, ops.random}
_BAD_OVERLAP = (
    "unsupported operation: some elements of the input tensor and the written-to tensor refer to a single memory "
    "location. Please clone() the tensor before performing the operation."
)


def check_view(aliases: Aliases, locate: Locate, node: Node, shape: Callable[[], Sequence[Any]]) -> frozenset[int]:
    """Refuse a `view`, where its chain starts at a tensor whose layout is beyond doubt.

    Gives the inputs that this takes to be row-major.
    """
    source, layouts = node.operands[0], aliases.layouts
    root = aliases.root(source)
    if source not in layouts or root not in layouts or only_splits(source.type.shape, node.result.type.shape):
        return frozenset()
    holder = item.operands[0] if (item := root.made_by(ops.list_get)) else root
    is_input = holder in aliases.module.main.params
    is_plain = is_input if holder.node is None else holder.node.op in _PLAIN or holder.node.op.elementwise
    is_checked = is_plain and layouts[root].row_major and not layouts[source].row_major
    if is_checked:
        structure.require(locate(source).can_view(shape()), RuntimeError, BAD_VIEW)
    return layouts[root].inputs if is_checked or is_input else frozenset()


def _are_rows(aliases: Aliases, a: Value, b: Value) -> bool:
    """Whether both only select along the same axes of one tensor, and so are either apart or the same."""
    first, second = ([(view.op, view.attrs) for view in aliases.chain(x) if view.op not in MARKS] for x in (a, b))
    return first == second and all(op is ops.select for op, _ in first)


def _is_elementwise(value: Value) -> bool:
    while same := value.made_by(ops.arranged, ops.cast, ops.clone):
        value = same.operands[0]
    return value.node is not None and value.node.op.elementwise


def check_overlaps(aliases: Aliases, locate: Locate, references: Mapping[Value, Reference], write: Node) -> None:
    """Refuse a write whose target shares some of its places with a source.

    Where neither has gaps, that is eager's error. Elsewhere eager reads what it has just written, in an order that
    depends on its kernel.
    """
    target, value, *sources = write.operands
    root, layout = aliases.root(target), aliases.layouts.get(aliases.root(target))
    for source in sources[: -1 if write.attrs.get("masked") else None]:
        if target in references and source in references and references[target].heap is references[source].heap:
            together = equal(references[target].handle, references[source].handle)
        elif root is aliases.root(source) and not _are_rows(aliases, target, source):
            together = True
        else:
            continue
        written, read = locate(target), locate(source)
        if together is not True or (layout is not None and layout.row_major):
            clash = together & written.partly_overlaps(read)
            structure.require(ops.apply("not", clash), RuntimeError, _BAD_OVERLAP)
        is_copy = aliases.root(value) is aliases.root(source)
        if 0 < target.rank >= source.rank and (is_copy or _is_elementwise(value)):
            own = aliases.layouts.get(target)
            order = (own and own.order) or range(target.rank)
            read = read.viewed(ops.expand, (), {}, written.shape)
            clash = together & written.overwrites_unread(read, order, is_copy, target.device)
            cause = "this writes to elements that it still has to read, and eager's result then depends on its kernel"
            message = str(refusal(write, cause, "call `.clone()` on the right-hand side"))
            structure.require(ops.apply("not", clash), CaptureError, message)


def is_a_fill(aliases: Aliases, write: Node) -> bool:
    """Whether all places get one number, so that it does no harm if some are the same place."""
    value = write.operands[1]
    while aliases.class_of(value) not in aliases.written:
        if not (same := value.made_by(ops.arranged, ops.expand)):
            return value.made_by(ops.full) is not None
        value = same.operands[0]
    return False


def _may_have_windows(aliases: Aliases, target: Value) -> bool:
    views = (node for node in aliases.order if node.op in (ops.gather_view, ops.as_strided))
    return any(aliases.class_of(view.result) is aliases.class_of(target) for view in views)


def check_windows(aliases: Aliases, locate: Locate, write: Node) -> None:
    """The graph writes a whole view, in which each window would undo what went to the same places in the others."""
    target = write.operands[0]
    if target.rank > 1 and not is_a_fill(aliases, write) and _may_have_windows(aliases, target):
        cause = "this writes to a view whose elements overlap, as those of `unfold` may"
        message = str(refusal(write, cause, "write to one window at a time, or use `index_add_` or `F.fold`"))
        structure.require(ops.apply("not", locate(target).may_overlap_itself()), CaptureError, message)
