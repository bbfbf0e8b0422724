"""Containers that change while they are iterated."""

import collections
import copy
import types

import pytest
from support import agree

import anabranch as ab


def list_grows(n):
    items = [n]
    for item in items:
        if item > 0:
            items.append(item - 1)
    return items


def reversed_list_shrinks(n):
    items, seen = list(range(6)), []
    for item in reversed(items):
        seen.append(item)
        for _ in range(min(n, len(items))):
            items.pop()
    return seen


def ended_iterator_stays_ended(n):
    items = list(range(n))
    rest = iter(items)
    total = sum(rest)
    items.append(9)
    return total, next(rest, None)


def deque_grows(n):
    queue = collections.deque(range(n))
    for item in queue:
        queue[0] = 5
        if item == 2:
            queue.append(0)
    return list(queue)


def dict_grows(n):
    table = {"a": 1, "b": 2}
    for key, value in table.items():
        table[key] = n
        if value == n:
            table["c"] = 3
    return table


def dict_shrinks_before_a_break(n):
    table = {"a": 1, "b": 2, "c": 3}
    for key in table:
        if table[key] == n:
            del table[key]
            break
    return table


def ordered_dict_moves(n):
    table = collections.OrderedDict(a=1, b=2)
    for key in table:
        if table[key] == n:
            table.move_to_end(key)
    return list(table)


def set_shrinks(n):
    members = {1, 2}
    try:
        for member in members:
            if member == n:
                members.remove(member)
    except RuntimeError as error:
        return str(error)
    return None


def zip_ends_first(n):
    table = {"a": 1, "b": 2}
    for _ in zip(range(n), table, strict=False):
        table["c"] = 3
    return len(table)


@pytest.mark.parametrize(
    "program",
    [
        *(list_grows, reversed_list_shrinks, ended_iterator_stays_ended, deque_grows, dict_grows),
        *(dict_shrinks_before_a_break, ordered_dict_moves, set_shrinks, zip_ends_first),
    ],
)
def test_as_in_eager(program):
    agree(program, lambda: [(n,) for n in range(5)])


def test_keys_that_are_replaced_are_refused():
    def rename():
        table = {"a": 1, "b": 2}
        for key in table:
            table[key.upper()] = table.pop(key)

    with pytest.raises(ab.CaptureError, match="replaced while it is iterated"):
        ab.jit(rename, backend="torch")()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, dict.copy])
def test_a_copy_of_an_objects_attributes_is_another_dict(duplicate):
    def rename(n):
        config = types.SimpleNamespace(size=n)
        fields = duplicate(vars(config))
        for name in vars(config):
            fields[name.upper()] = fields.pop(name)
        return fields, config.size

    agree(rename, lambda: [(1,)])
