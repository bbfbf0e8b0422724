"""Everyday Python around run-time control flow. Each program is run against eager on several paths and sizes."""

import bisect
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import heapq
import itertools
import math
import operator
import sys
import types
import typing

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import agree
from torch import nn

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


@program
def joined_list_is_appended_to(x):
    items = [x * 3]
    if len(x) > 1:
        items = items[-2:]
    items.append(x)
    return items


@program
def table_of_numbers(x):
    n = len(x)
    table = [[0] * (n + 1) for _ in range(n + 1)]
    for i in range(1, n + 1):
        for j in range(1, n + 1):
            table[i][j] = table[i - 1][j - 1] + 1 if x[i - 1] > x[j - 1] else max(table[i - 1][j], table[i][j - 1])
    return table[n][n], table


@program
def current_run_is_also_in_the_list(x):
    runs, current = [], []
    for value in x:
        current.append(value)
        if value > 1:
            runs.append(current)
            current = []
    return runs, current


@program
def list_of_dicts(x):
    history = []
    for i, value in enumerate(x):
        history.append({"step": i, "loss": value * 2})
    return history, history[-1]["loss"]


@program
def list_of_mixed_items(x):
    return [value if value > 0 else None for value in x]


@program
def deque_with_a_limit(x):
    window, total = collections.deque(maxlen=2), 0.0
    for value in x:
        window.append(float(value))
        total += sum(window) / len(window)
    return total, list(window)


@program
def set_of_visited_numbers(x):
    seen, repeats = set(), 0
    for value in x:
        key = int(value) % 3
        if key in seen:
            repeats += 1
        seen.add(key)
    return repeats, len(seen), sorted(seen)


@program
def sorted_by_a_run_time_key(x):
    pairs = [(float(value), i) for i, value in enumerate(x)]
    pairs.sort(key=lambda pair: -pair[0])
    return pairs, max(pairs), min(pairs, key=operator.itemgetter(1)), sorted(x.tolist(), reverse=True)


@program
def heap_and_bisect(x):
    heap, ordered = [], []
    for value in x.tolist():
        heapq.heappush(heap, value)
        bisect.insort(ordered, value)
    return heapq.heappop(heap), heap, ordered


@program
def itertools_over_rows(x):
    steps = [b - a for a, b in itertools.pairwise(x)]
    first = list(itertools.islice(itertools.chain(x, [x.sum()]), 3))
    for count in itertools.count():
        if count * count > x.sum():
            break
    return steps, first, count, list(itertools.accumulate(x)), list(itertools.product(range(2), "ab"))


@program
def map_filter_and_zip_of_one_iterator(x):
    it = iter(x)
    return list(map(torch.neg, filter(lambda v: v > 0, x))), [a * b for a, b in zip(it, it)]


@program
def counters_and_default_dicts(x):
    counts, groups = collections.Counter("aab"), collections.defaultdict(list)
    for value in x:
        side = "high" if value > 1 else "low"
        groups[side].append(value)
    return counts["a"], counts["z"], len(groups["high"]), groups["low"]


@program
def dict_indexed_by_a_run_time_number(x):
    return {0: x, 1: x * 2, 2: "two"}[int(x.argmax())], {1: 5}.get(len(x), -1)


@program
def dict_keys_differ_by_path(x):
    found = {"x": x}
    if x.sum() > 0:
        found["positive"] = True
    if x.max() > 3:
        found["large"] = x.max()
    return found, list(found), "large" in found, {**found, "n": len(found)}


@program
def formats(x):
    n, peak = len(x), x.max().item()
    print("%d items, peak %.2f, %s%%" % (n, peak, x), f"{n} and {peak:>5}", f"{n=} {x.sum():.3f} {x!r}")
    print(", ".join(str(k * n) for k in (1, 2)), [n, x], {"a": peak}, file=sys.stdout)
    return f"{n:03d}" + "!"


@program
def implicit_errors_are_caught(x):
    try:
        y = x[3]
    except IndexError:
        y = x[0] * 10
    try:
        y = y + 6 // (len(x) - 2)
    except ZeroDivisionError:
        print("two")
    try:
        y = y + (x + torch.ones(3)).sum()
    except RuntimeError:
        y = -y
    return y


@program
def finally_prints_when_an_index_fails(x):
    try:
        return x[2]
    finally:
        print("left")


@program
def suppress_and_nested_handlers(x):
    y = x
    with contextlib.suppress(KeyError):
        try:
            if x.sum() > 2:
                raise KeyError("k")
            if x.sum() < 0:
                raise ValueError(f"sum {x.sum().item()}")
        except ValueError as error:
            print(error)
            if len(x) == 2:
                raise
        y = y + 1
    return y


def checked(value):
    if value < 0:
        raise ArithmeticError(value)
    return value.sqrt()


@program
def callee_raises_inside_a_loop(x):
    total, failures = 0.0, 0
    for value in x:
        try:
            total = total + float(checked(value) * 2)
        except ArithmeticError:
            failures += 1
            continue
        total += 1
    return total, failures


def averager():
    total, count = 0.0, 0
    try:
        while True:
            value = yield total / max(count, 1)
            total, count = total + value, count + 1
    finally:
        print("closed")


@program
def generator_is_sent_values(x):
    mean = averager()
    result = next(mean)
    for value in x:
        result = mean.send(float(value))
    mean.close()
    return result


def positives(x):
    try:
        for value in x:
            if value > 0:
                yield value
    finally:
        print("released")


@program
def generator_is_dropped_by_break(x):
    total = x.sum()
    for value in positives(x):
        total = total + value
        if value > 2:
            break
    return total


@dataclasses.dataclass(frozen=True, order=True)
class Point:
    a: float
    b: float = 1.0


@dataclasses.dataclass
class Box:
    items: list = dataclasses.field(default_factory=list)
    size: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.size = len(self.items)


@program
def dataclasses_compare_and_print(x):
    point, box = Point(float(x[0])), Box()
    box.items.append(x)
    print(point)
    return point == Point(0.5), point < Point(0.3), box, dataclasses.asdict(point), copy.deepcopy(box).size


class Level(enum.IntEnum):
    LOW = 0
    HIGH = 1


class Pair(typing.NamedTuple):
    left: torch.Tensor
    right: int = 3

    def total(self):
        return self.left.sum() + self.right


@program
def enums_and_named_tuples(x):
    level = Level(int(x.sum() > 0))
    pair = Pair(x)._replace(right=level + len(Level))
    return level.name, pair.total(), pair._asdict(), [member.value for member in Level]


@program
def structural_match(x):
    value = Point(float(x[0])) if x.sum() > 2 else {"k": x, "z": 1} if x.sum() > 0 else [x, 1, 2]
    match value:
        case Point(a, b=1.0) if a > 1:
            return a
        case {"k": y, **rest}:
            return y, rest
        case [first, *others]:
            return first, others
    return None


class Slotted:
    __slots__ = ("__hidden", "value")
    made = 0

    def __init__(self, value):
        self.value, self.__hidden = value, 2

    def __len__(self):
        return self.__hidden

    def __getitem__(self, position):
        if position >= 2:
            raise IndexError(position)
        return self.value * position

    def __radd__(self, other):
        return other + self.value

    def __repr__(self):
        return f"Slotted({len(self.value)})"

    @classmethod
    def of(cls, value):
        return cls(value)

    @staticmethod
    def unit():
        return 1


@program
def protocols_of_a_class(x):
    thing = Slotted.of(x)
    print(thing)
    return list(thing), 1 + thing, x + thing, thing.unit(), bool(thing), hasattr(thing, "nothing")


@program
def class_defined_inside(x):
    @dataclasses.dataclass
    class Local:
        value: torch.Tensor

        @property
        def double(self):
            return self.value * 2

    space = types.SimpleNamespace(a=Local(x))
    if x.sum() > 0:
        space.a = Local(x + 1)
    return space.a.double


@functools.lru_cache
def ramp(n):
    return torch.arange(n) * 1.0


@program
def cached_and_numpy_constants(x):
    return x.sum() + ramp(3), x * np.sqrt(2) + np.pi, torch.tensor(np.linspace(0, 1, 3)), torch.finfo(x.dtype).eps


@program
def modules_made_on_the_way(x):
    return nn.Softmax(dim=0)(nn.Sequential(nn.ReLU(), nn.Tanh())(x)), nn.MSELoss()(x, x * 2)


@program
def axis_chosen_by_a_branch(x):
    grid = torch.outer(x, torch.ones(2))
    return grid.sum(0 if x.sum() > 0 else 1), grid[:1].squeeze(), x.squeeze().dim()


@program
def tuples_of_run_time_length(x):
    parts = x.split(2)
    rows = tuple(value * 2 for value in x)
    return torch.cat(parts[::-1]), torch.stack(rows + (x[0],)), isinstance(parts, tuple), len(parts)


@program
def starred_targets_and_slice_assignment(x):
    first, *rest = x.tolist()
    rest[:1] = [first, first]
    del rest[-1:]
    return rest, rest.count(first), rest * 2 == rest + rest


@program
def numbers(x):
    n, v = len(x), x[0].item()
    return (
        n**-1,
        2**n,
        -n >> 1,
        ~n,
        n & 1,
        v // 0.5,
        v % 1,
        math.hypot(v, n),
        math.log(n, 2),
        pow(3, n, 5),
        n.bit_length(),
    )


@program
def long_pure_python_loop(x):
    total = 0
    for i in range(100_000):
        total += i % 7
    return x + total


@program
def many_early_returns_over_known_items(x):
    for name, limit in {"a": 12, "b": 9, "c": 6, "d": 3, "e": 1.5, "f": 1, "g": 0, "h": -1}.items():
        if x.sum() > limit:
            return name
        x = x * 1.01
    return x


@program
def long_range_builds_a_tuple(x):
    outputs = ()
    for i in range(12):
        x = F.softplus(x).sin() * 2 - i
        outputs += (x,)
    return outputs


def search(x, path):
    if len(path) >= len(x):
        return sum(path)
    return max(search(x, path + [0.0]), search(x, path + [float(x[len(path)])]))


@program
def recursion_passes_new_lists(x):
    return search(x, [])


def descend(n):
    if n == 0:
        raise LookupError("bottom")
    try:
        return descend(n - 1) + 1
    except LookupError:
        if n < 3:
            raise
        return 100


@program
def exception_crosses_recursive_calls(x):
    return descend(len(x))


@program
def inner_gradient_steps(x):
    with torch.enable_grad():
        while x.abs().max() > 1:
            x = x.detach().requires_grad_()
            (slope,) = torch.autograd.grad((x * x).sum(), x)
            x = x - 0.2 * slope
    return x.detach()


@program
def containers_are_initialised_again(x):
    items, members, queue = [1, 2], {1, 2}, collections.deque([1, 2])
    for container in (items, members, queue):
        container.__init__([3])
    return x + sum(items) + 10 * sum(members) + 100 * sum(queue)


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_matches_eager(function):
    agree(function)
