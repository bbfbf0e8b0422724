"""Lists. A change takes over the old list, and so is made in place unless something else still holds it."""

from __future__ import annotations

from typing import Any

from anabranch.backends.native import ctext, poly, tensors
from anabranch.backends.native.ctext import NAMES, NUMBERS
from anabranch.backends.native.expressions import cast
from anabranch.backends.native.lowering import Lowering, owned, rule
from anabranch.backends.native.poly import Size, text
from anabranch.backends.native.rules.movement import take_from_list
from anabranch.backends.native.steps import Buffer
from anabranch.backends.native.tensors import Stored, Tensor
from anabranch.ir import Node


def _length(low: Lowering, items: Buffer) -> Size:
    return low.integer(f"{items.slot}->length")


def _position(low: Lowering, items: Buffer, position: Size, message: str) -> str:
    length = _length(low, items)
    place = low.wrapped(position, length)
    low.require_inside(place, length, IndexError, message)
    return text(place)


def _fill(call: str, words: list[tuple[str, str]]) -> list[str]:
    writes = [f"item[{at}].{member} = {value};" for at, (member, value) in enumerate(words)]
    return ["{", f"ab_word *item = {call};", "if (!item) goto fail;", *writes, "}"]


def _new(low: Lowering, node: Node, room: Size) -> Buffer:
    made, item = low.buffer(None), node.result.type.item
    arguments = f"{ctext.words(item)}, {int(ctext.owns(item))}, {text(room)}"
    low.code(f"if (ab_list_new(cx, &{made.slot}, {arguments})) goto fail;", makes=[made])
    return made


def _take(low: Lowering, node: Node, items: Buffer) -> Buffer:
    low.release_store(node)
    take_from_list(low, node)
    made = low.buffer(None)
    low.code(f"{made.slot} = {items.taken};", makes=[made])
    return made


def _put(low: Lowering, made: Buffer, function: str, position: str, words: list[tuple[str, str]]) -> Buffer:
    low.code(*_fill(f"{function}(cx, &{made.slot}, {position})", words), changes=[made.slot])
    return made


@rule("list_new")
def _list_new(low: Lowering, node: Node, *items: Any) -> Buffer:
    made = _new(low, node, len(items))
    for position, (value, item) in enumerate(zip(node.operands, items, strict=True)):
        _put(low, made, "ab_list_insert", str(position), low.pack([value.type], [item], True))
    return made


@rule("list_len")
def _list_len(low: Lowering, node: Node, items: Buffer) -> Size:
    return _length(low, items)


@rule("list_get")
def _list_get(low: Lowering, node: Node, items: Buffer, position: Size) -> Any:
    place, type_ = _position(low, items, position, "list index out of range"), node.result.type
    low.facts["place", node] = place
    lines = ["{", f"ab_word *item = {items.slot}->words + {place} * {ctext.words(type_)};"]
    lines += ["AB_SHARE(item->p);"] * ctext.owns(type_)
    (made,) = low.unpack([type_], "item", lines)
    low.code(*lines, "}", makes=owned([made]))
    return made


@rule("list_set")
def _list_set(low: Lowering, node: Node, items: Buffer, position: Size, item: Any) -> Buffer:
    items = low.facts.get(("vacated", node), items)
    place = _position(low, items, position, "list assignment index out of range")
    words = low.pack([node.operands[2].type], [item], True)
    return _put(low, _take(low, node, items), "ab_list_replace", place, words)


@rule("list_append")
def _list_append(low: Lowering, node: Node, items: Buffer, item: Any) -> Buffer:
    words = low.pack([node.operands[1].type], [item], True)
    made = _take(low, node, items)
    return _put(low, made, "ab_list_insert", f"{made.slot}->length", words)


@rule("list_insert")
def _list_insert(low: Lowering, node: Node, items: Buffer, position: Size, item: Any) -> Buffer:
    length = _length(low, items)
    at = text(low.wrapped(position, length))
    place = low.let("i64", f"{at} < 0 ? 0 : {at} > {length} ? {length} : {at}")
    words = low.pack([node.operands[2].type], [item], True)
    return _put(low, _take(low, node, items), "ab_list_insert", place, words)


@rule("list_delete")
def _list_delete(low: Lowering, node: Node, items: Buffer, position: Size) -> Buffer:
    place = _position(low, items, position, "pop index out of range")
    made = _take(low, node, items)
    low.code(f"if (ab_list_delete(cx, &{made.slot}, {place})) goto fail;", changes=[made.slot])
    return made


def _extend(low: Lowering, made: Buffer, items: Buffer, *bounds: Size) -> Buffer:
    call = f"ab_list_extend(cx, &{made.slot}, {items.slot}, {', '.join(map(text, bounds))})"
    low.code(f"if ({call}) goto fail;", changes=[made.slot], timed=True)
    return made


@rule("list_slice")
def _list_slice(low: Lowering, node: Node, items: Buffer, start: Size, count: Size, step: Size) -> Buffer:
    a, n, length = text(start), text(count), _length(low, items)
    last = f"(unsigned __int128)({a} + (__int128)({n} - 1) * {text(step)})"
    condition = f"{n} == 0 || ({n} > 0 && (uint64_t){a} < {length} && {last} < {length})"
    low.require(condition, IndexError, "list index out of range")
    return _extend(low, _new(low, node, count), items, start, count, step)


@rule("list_concat")
def _list_concat(low: Lowering, node: Node, first: Buffer, second: Buffer) -> Buffer:
    count = _length(low, second)
    return _extend(low, _take(low, node, first), second, 0, count, 1)


@rule("list_stack", "list_cat")
def _list_join(low: Lowering, node: Node, items: Buffer) -> Tensor:
    item, type_ = node.operands[0].type.item, node.result.type
    call = f"ab_list_join(cx, {items.slot}, {item.dtype.itemsize}, {item.rank}, {node.attrs.get('axis', -1)}, joined)"
    lines = ["{", f"ab_word joined[{ctext.words(type_)}];", f"if ({call}) goto fail;"]
    (made,) = low.unpack([type_], "joined", lines)
    low.code(*lines, "}", makes=owned([made]), timed=True, cost=poly.guess(poly.product(made.shape)) / 8)
    return made


@rule("list_tensor")
def _list_tensor(low: Lowering, node: Node, items: Buffer) -> Tensor:
    dtype, length = NUMBERS[node.operands[0].type.item.kind], _length(low, items)
    words = low.buffer(dtype)
    low.code(f"{words.slot} = {items.taken};", f"{words.data} = ({NAMES[dtype]} *){words.slot}->words;", makes=[words])
    numbers, wanted = Stored(dtype, (length,), words, (8 // dtype.itemsize,)), node.attrs["dtype"]
    return low.copies(tensors.mapped(wanted, lambda number: cast(number, wanted), [numbers]))[0]
