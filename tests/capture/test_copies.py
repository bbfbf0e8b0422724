"""The identity of objects that lists of run-time length hold by value."""

import dataclasses
import types

import pytest
from support import agree

import anabranch as ab


class Box:
    def __init__(self, value):
        self.value = value


@dataclasses.dataclass
class Point:
    x: int


def counts():
    return [(5,), (2,), (3,)]


def all_but_the_best(n):
    boxes = [Box(i % 3) for i in range(n)]
    best = max(boxes, key=lambda box: box.value)
    return [box.value for box in boxes if box is not best]


def found_by_identity(n):
    boxes, last = [], None
    for i in range(n):
        last = Box(i)
        boxes.append(last)
    boxes.remove(boxes[0])
    return boxes[-1] is last, last in boxes, boxes.index(last), [box.value for box in boxes]


def rows_told_apart(n):
    rows = [[0] for _ in range(n)]
    first = rows[0]
    rows[0].append(1)
    return [row is first for row in rows]


def popped_and_changed(n):
    boxes, total = [Box(i) for i in range(n)], 0
    while boxes:
        box = boxes.pop()
        box.value += 1
        total += box.value
    return total


@pytest.mark.parametrize("program", [all_but_the_best, found_by_identity, rows_told_apart, popped_and_changed])
def test_identity_inside_the_call(program):
    agree(program, counts)


def appended_and_kept(make, n):
    items, last = [], None
    for i in range(n):
        last = make(i)
        items.append(last)
    return items, last


@pytest.mark.parametrize("make", [Box, lambda i: [i], lambda i: {"step": i}])
def test_an_item_that_is_also_a_result_is_one_object(make):
    items, last = ab.jit(lambda n: appended_and_kept(make, n), backend="torch")(3)
    assert [item is last for item in items] == [False, False, True]


def test_an_item_that_is_also_state_is_one_object():
    holder = types.SimpleNamespace(last=None)

    def fill(n):
        items, holder.last = appended_and_kept(Box, n)
        return items

    assert ab.jit(fill, backend="torch")(3)[-1] is holder.last


def test_two_lists_share_their_items():
    def split(n):
        records = [{"step": i} for i in range(n)]
        return records, [record for record in records if record["step"] > 0]

    records, late = ab.jit(split, backend="torch")(3)
    assert late == [{"step": 1}, {"step": 2}] and late[0] is records[1] and late[1] is records[2]


def test_a_program_gives_one_object_too():
    items, last = ab.capture(lambda n: appended_and_kept(Point, n), 3)(2)
    assert items == [Point(0), Point(1)] and items[1] is last


def test_a_program_rejects_one_list_in_two_arguments():
    def grow(first, second):
        first.append(1)
        return len(second)

    program, items = ab.capture(grow, [1], [1]), [1]
    with pytest.raises(ab.InputError, match="another argument"):
        program(items, items)
    assert program(items, [1]) == 1 and items == [1, 1]
