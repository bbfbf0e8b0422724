"""What the random programs import: modules, and the functions and classes that are the same in all of them."""

# ruff: noqa: F401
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
import types
import typing

import torch

PRIMES = (2, 3, 5, 7)


class Stop(Exception):
    pass


class Halt(ValueError):
    pass


class Color(enum.Enum):
    RED, GREEN, BLUE = 0, 1, 2


class Pair(typing.NamedTuple):
    first: int
    second: int


@dataclasses.dataclass
class Point:
    left: int
    right: int = 0

    def norm(self):
        return abs(self.left) + abs(self.right)


class Box:
    def __init__(self, value):
        self.value = value

    @classmethod
    def of(cls, value):
        return cls(cls.__wrap(value))

    @staticmethod
    def __wrap(value):
        return value % 5

    @property
    def double(self):
        return 2 * self.value

    @double.setter
    def double(self, value):
        self.value = value // 2

    def bump(self, by):
        self.value += by
        return self.value

    def __add__(self, other):
        return Box(self.value + other.value) if isinstance(other, Box) else NotImplemented

    def __radd__(self, other):
        return Box(other - self.value)

    def __iadd__(self, other):
        self.value += other
        return self

    def __lt__(self, other):
        return self.value < other.value

    def __bool__(self):
        return self.value > 0

    def __getitem__(self, key):
        return self.value - key

    def __call__(self, other):
        return max(self.value, other)

    def __repr__(self):
        return f"Box({self.value})"


class Crate(Box):
    def bump(self, by):
        return super().bump(-by) + 1


class Countdown:
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return self

    def __next__(self):
        if self.count <= 0:
            raise StopIteration
        self.count -= 1
        return self.count


class Squares:
    """Iterable by `__getitem__` alone."""

    def __init__(self, count):
        self.count = count

    def __getitem__(self, place):
        if place >= self.count:
            raise IndexError(place)
        return place * place


class Announce:
    def __init__(self, number):
        self.number = number

    def __enter__(self):
        return self.number

    def __exit__(self, kind, error, traceback):
        print("left", self.number, kind is None)


class Swallow:
    def __init__(self, kind):
        self.kind = kind

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        return isinstance(error, self.kind)


@contextlib.contextmanager
def bracket(number):
    try:
        yield number + 1
    finally:
        print("closed", number)


def plus_one(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs) + 1

    return wrapper


def checked(number):
    if number % 3 == 0:
        raise Stop(number)
    return number


def weigh(one=0, two=1, **others):
    return one - 2 * two + len(others)


def fibonacci(place):
    return place if place < 2 else fibonacci(place - 1) + fibonacci(place - 2)


def evens(count):
    for number in range(count):
        if number % 2 == 0:
            yield number
    yield -1


def totals(total):
    while True:
        caught = False
        try:
            step = yield total
        except Stop:
            caught = True
        total = -total if caught else total + step


def descend(vector, depth):
    if depth <= 0:
        return vector
    vector += 1
    return descend(vector if depth % 2 else vector * 2, depth - 1)


def scale_tail(vector, depth):
    if depth > 0:
        vector.mul_(0.5)
        scale_tail(vector[1:], depth - 1)


class Shift(torch.nn.Module):
    def __init__(self, by):
        super().__init__()
        self.register_buffer("by", torch.tensor(by, dtype=torch.float64))

    def forward(self, vector):
        return vector + self.by


class Stateful(torch.nn.Module):
    """The base of the programs that use `self`."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, dtype=torch.float64))
        self.count, self.last, self.history, self.table = 0, None, [], {"hits": 0}
        self.layers = torch.nn.ModuleList([Shift(1.0), torch.nn.ReLU()])
        self.both = torch.nn.Sequential(*self.layers)
        ticks = 0

        def tick():
            nonlocal ticks
            ticks += 1
            return ticks % 4

        self.tick = tick
