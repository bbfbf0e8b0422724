"""Built-in iterators, containers and exceptions, where their stand-ins could differ from them."""

import collections
import copy
import functools
import heapq
import itertools
import operator
import struct

import pytest
import torch
from support import agree

import anabranch as ab
from anabranch.capture.interpreter import machine
from anabranch.capture.prelude.tables import Table


def counts():
    return [(5,), (2,), (7,)]


def loud(n):
    for i in range(n):
        print(i)
        yield i


def cycle_is_lazy(n):
    return next(itertools.cycle(loud(n)))


def zip_longest_takes_turns(n):
    items = iter(range(n))
    return list(itertools.zip_longest(items, items, fillvalue=-1))


def lists_are_read_as_they_change(n):
    items = [1, 2]
    rounds, rows = itertools.cycle(items), itertools.zip_longest(items, [7], fillvalue=0)
    items.append(n)
    return [next(rounds) for _ in range(5)], list(rows)


def islice_skips_to_its_start(n):
    items = iter(range(n))
    next(itertools.islice(items, 2, 1), None)
    return list(items)


def islice_checks_its_bounds(n):
    return list(itertools.islice(range(9), n - 3))


def unpacking_takes_one_more(n):
    items = (i for i in range(n))
    try:
        _, _ = items
    except ValueError:
        pass
    return list(items)


def index_has_bounds(n):
    return [7, 2, 5, 2].index(n, -2, 3)


def operators_change_in_place(n):
    items = same_items = [n]
    members = same_members = {1, 2, 3, 4}
    items *= 2
    members -= {1}
    members &= {2, 3}
    members ^= {3, 9}
    return same_items, sorted(same_members)


def set_operators_take_sets(n):
    return {1} | [n]


def members_are_hashable(n):
    return [n] in {n}


def values_are_no_set(n):
    table = {1: 2}
    return table.values() == table.values(), table.keys() == {1}


def deque_turns(n):
    items = collections.deque(range(n), maxlen=4)
    items.rotate(n - 4)
    items.extendleft([8])
    items.insert(0, 9)
    return list(items)


def deque_has_no_slices(n):
    return collections.deque([n])[:1]


def heap_is_built(n):
    heap = [i * 5 % 7 for i in range(n)]
    heapq.heapify(heap)
    return heapq.heappushpop(heap, 3), heapq.heapreplace(heap, 4), heap


def extremes_and_groups(n):
    items = [i * 5 % 7 // 3 for i in range(n)]
    return heapq.nsmallest(n - 3, items), [(key, len(list(group))) for key, group in itertools.groupby(items)]


def rows_are_copied_deeply(n):
    rows = [[i] for i in range(n)]
    others = copy.deepcopy(rows)
    others[0].append(1)
    return rows, others


def default_needs_an_iterable(n):
    return max(n, 2, default=1)


def name_of_an_exception_is_unbound(n):
    error = None
    for i in range(n):
        try:
            raise KeyError(i)
        except KeyError as error:
            break
    return error


def number_picks_the_class(n):
    try:
        raise OSError(2, "missing")
    except FileNotFoundError:
        return n


def keys_come_and_go(n):
    table = {}
    for i in range(30 * n):
        table[i * 7] = [i]
        if len(table) > 3:
            del table[(i - 3) * 7]
    table[(30 * n - 1) * 7].append(-1)
    return list(table.items())


@pytest.mark.parametrize(
    "program",
    [
        *(cycle_is_lazy, zip_longest_takes_turns, islice_skips_to_its_start, islice_checks_its_bounds),
        *(unpacking_takes_one_more, index_has_bounds, operators_change_in_place, set_operators_take_sets),
        *(members_are_hashable, values_are_no_set, deque_turns, deque_has_no_slices, heap_is_built),
        *(default_needs_an_iterable, name_of_an_exception_is_unbound, number_picks_the_class, keys_come_and_go),
        *(extremes_and_groups, rows_are_copied_deeply, lists_are_read_as_they_change),
    ],
)
def test_agrees_with_python(program):
    agree(program, counts)


def test_deleted_entries_give_their_rows_back():
    table = Table()
    for key in range(1000):
        table.set(key, -key)
        table.pop(key - 3, None)
    assert len(table.keys) < 100 and list(table.iterate("items", False)) == [(key, -key) for key in range(997, 1000)]


def test_sorting_a_nan_is_refused():
    with pytest.raises(ab.CaptureError, match="NaN"):
        ab.jit(lambda values: sorted(values), backend="torch")([3.0, float("nan"), 1.0])


def test_going_on_with_a_map_that_raised_is_refused():
    def second(values):
        quotients = map(lambda value: 6 // value, values)
        try:
            return next(quotients)
        except ZeroDivisionError:
            return next(quotients)

    compiled = ab.jit(second, backend="torch")
    assert compiled([2, 3]) == 3
    with pytest.raises(ab.CaptureError, match="after it raised"):
        compiled([0, 3])


def test_attributes_with_underscores_are_returned():
    class Tagged:
        pass

    def tag(n):
        made = Tagged()
        made.__tag__ = n
        return made

    assert vars(ab.jit(tag, backend="torch")(1)) == {"__tag__": 1}


def test_a_dropped_generator_raises_to_no_one():
    def fragile(n):
        try:
            yield n
        finally:
            print(1 // (n - 2))

    compiled = ab.jit(lambda n: next(fragile(n)), backend="torch")
    assert [compiled(2), compiled(3)] == [2, 3]


@pytest.mark.parametrize("position, rebinds", [(5, False), (-1, False), (-1, True)])
def test_an_exception_that_abandons_a_generator_is_refused(position, rebinds):
    log = []

    def logged():
        try:
            yield 0
        finally:
            log.append("closed")

    def pick(x, position):
        items = logged()
        next(items)
        if rebinds:
            items = None
        if position < 0:
            raise ValueError
        return x[position]

    with pytest.raises(ab.CaptureError, match=r"(?s)generator is dropped.*yield 0"):
        ab.jit(pick, backend="torch")(torch.ones(2), position)


def test_requires_grad_in_a_loop_reaches_the_argument():
    def double(x, n):
        for _ in range(n):
            x.requires_grad_()
            x = (x * 2).detach()
        return x

    compiled = ab.jit(double, backend="torch")
    for n in (2, 0):
        x = torch.ones(1)
        assert compiled(x, n).item() == 2**n and x.requires_grad == (n > 0)


def test_requires_grad_on_one_of_two_arguments_is_refused():
    def mark(x, y):
        return (x if x.sum() > 0 else y).requires_grad_()

    with pytest.raises(ab.CaptureError, match="requires_grad"):
        ab.jit(mark, backend="torch")(torch.ones(1), torch.ones(1))


def test_too_much_work_is_refused_once_and_for_all(monkeypatch):
    def nested(n):
        return sum(i * j for i in range(n) for j in range(i) if j % 2)

    compiled = ab.jit(nested, backend="torch")
    for limit in (20, machine.MAX_REGIONS):
        monkeypatch.setattr(machine, "MAX_REGIONS", limit)
        monkeypatch.setattr(machine, "REGIONS_PER_INPUT", 0)
        with pytest.raises(ab.CaptureError, match=r"(?s)more than 20 run-time branches.*test_builtin_corners.py"):
            compiled(4)


class Left:
    def __add__(self, other):
        return "added"

    def __radd__(self, other):
        return "reflected"


class Inherits(Left):
    pass


class Overrides(Left):
    def __radd__(self, other):
        return "overridden"


def test_a_subclass_goes_first_only_with_a_reflected_method_of_its_own():
    agree(lambda n: (Left() + Inherits(), Left() + Overrides()), counts)


def test_vars_of_one_of_two_objects():
    def function(n):
        first, second = Left(), Left()
        first.a, first.b, second.c = n, 1, 2
        found = vars(first if n > 3 else second)
        found["d"] = n
        return dict(found), len(vars(first)), len(vars(second))

    agree(function, counts)


def test_rows_are_copied_deeply_in_a_loop():
    def function(n):
        rows = [[0], [n, 1]]
        while n > 2:
            n, rows = n - 2, copy.deepcopy(rows[:2] + [[1]])
        return len(rows), sum(rows[1])

    agree(function, counts)


Point = collections.namedtuple("Point", "x y")


def getters(n):
    points = [Point(i % 3, -i) for i in range(n)]
    lengths = list(map(operator.methodcaller("bit_length"), range(n)))
    return max(points, key=operator.attrgetter("x", "y")), operator.attrgetter("x", "y.y")(Point(n, points[1])), lengths


def compared(n):
    key = functools.cmp_to_key(lambda a, b: a % 3 - b % 3 or b - a)
    return sorted(range(n), key=key), max(range(n), key=key), key(n) == key(5), key(n) <= key(5), key(n) >= key(5)


def teed(n):
    first, second = itertools.tee(i * i for i in range(n))
    next(second, None)
    return list(zip(first, second, strict=False))


def accumulates_twice(n):
    return list(itertools.accumulate(range(n), lambda a, b: a + sum(itertools.accumulate(range(b)))))


@pytest.mark.parametrize("function", [getters, compared, teed, accumulates_twice])
def test_helpers_of_operator_functools_and_itertools(function):
    agree(function, counts)


def test_a_class_that_an_extension_makes_at_run_time_is_refused():
    with pytest.raises(ab.CaptureError, match="`Struct` are built by code that is not Python"):
        ab.jit(lambda n: struct.Struct("i").size + n, backend="torch")(1)


def test_a_tensor_that_is_nan_is_not_sought_by_its_value():
    compiled = ab.jit(lambda x, n: x in [x] * int(n), backend="torch")
    assert compiled(torch.tensor(1.0), torch.tensor(2)) is True
    with pytest.raises(ab.CaptureError, match="whether two tensors"):
        compiled(torch.tensor(torch.nan), torch.tensor(2))


def test_rows_after_an_empty_one_are_refused():
    compiled = ab.jit(lambda x, n: torch.tensor([x[:n].tolist(), x.tolist()]), backend="torch")
    with pytest.raises(ValueError, match="equal length"):
        compiled(torch.ones(3), 1)
    with pytest.raises(ab.CaptureError, match="first of these rows is empty"):
        compiled(torch.ones(3), 0)


def test_getters_from_outside():
    rows = [0]
    pick, shape = operator.itemgetter(rows), operator.attrgetter("shape", "T.shape")
    compiled, x = ab.jit(lambda x: (pick(x).tolist(), shape(x)), backend="torch"), torch.rand(3, 2)
    for row in (1, 2):
        rows.append(row)
        assert compiled(x) == (pick(x).tolist(), shape(x))


def test_a_string_times_an_object_with_an_index():
    twice = type("Twice", (), {"__index__": lambda self: 2})()
    assert ab.jit(lambda: ("a" * twice, twice * "b"))() == ("aa", "bb")


def test_sorted_items_whose_values_cannot_be_compared():
    def f(rows, labels):
        groups = collections.defaultdict(list)
        for row, label in zip(rows, labels, strict=True):
            groups[label.item()].append(row)
        return [(label, torch.stack(group).sum().item()) for label, group in sorted(groups.items())]

    assert ab.jit(f, backend="torch")(torch.arange(3.0), torch.tensor([1, 0, 1])) == [(0, 1.0), (1, 2.0)]


def test_sorted_keys_and_values_are_compared_whole():
    table = {"ab": (1, 2), "aa": (1, 1)}
    assert ab.jit(lambda n: (sorted({**table, "b": (n, 0)}.values()), sorted(table.keys())), backend="torch")(0) == (
        [(0, 0), (1, 1), (1, 2)],
        ["aa", "ab"],
    )
