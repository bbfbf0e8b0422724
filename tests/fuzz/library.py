"""What the random programs import: modules, and the functions and classes that are the same in all of them."""

# ruff: noqa: F401
import bisect
import collections
import collections.abc
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import heapq
import itertools
import logging
import math
import operator
import re
import types
import typing
import warnings

import numpy as np
import torch
import torch.utils.checkpoint

import anabranch as ab

PRIMES = (2, 3, 5, 7)
SETTINGS = types.SimpleNamespace(
    depth=2, sizes=[1, 3], names={0: 4, 2: 1}, allowed={0, 3}, scale=torch.tensor(0.5, dtype=torch.float64)
)
DEPTH = contextvars.ContextVar("depth")


class Printer(logging.Handler):
    def emit(self, record):
        print(record.levelname, record.getMessage())


LOG = logging.getLogger("random_program")
LOG.addHandler(Printer())
LOG.setLevel(logging.INFO)
LOG.propagate = False


class Stop(Exception):
    pass


class Halt(ValueError):
    pass


class Color(enum.Enum):
    RED, GREEN, BLUE = 0, 1, 2


class Rank(enum.IntEnum):
    LOW, HIGH = 1, 2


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


@dataclasses.dataclass(frozen=True, order=True)
class Version:
    major: int
    minor: int = 0
    notes: list = dataclasses.field(default_factory=list, compare=False)
    total: int = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "total", self.major + self.minor + len(self.notes))


class Slim:
    __slots__ = ("only",)

    def __init__(self, only):
        self.only = only


class Wrapped:
    """A descriptor that keeps a number from 0 to 3."""

    def __get__(self, owner, cls):
        return owner.kept

    def __set__(self, owner, value):
        owner.kept = value % 4


class Gauge:
    level = Wrapped()

    def __init__(self, level):
        self.level = level

    def __getattr__(self, name):
        if name != "anything":
            raise AttributeError(name)
        return self.level + 1

    @functools.cached_property
    def squared(self):
        return self.level**2

    def __index__(self):
        return self.level

    __len__ = __int__ = __round__ = __index__

    def __neg__(self):
        return -self.level

    def __rmatmul__(self, other):
        return other - self.level

    def __eq__(self, other):
        return self.level == other

    def __iter__(self):
        yield from range(self.level)

    def __reversed__(self):
        return iter((self.level, 0))

    def __setitem__(self, key, value):
        self.level = key + value

    def __delitem__(self, key):
        self.level -= key

    def __format__(self, spec):
        return f"{spec} {self.level}"

    def __str__(self):
        return f"at {self.level}"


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


@functools.lru_cache
def cached_square(number):
    return number * number


@ab.eager
def report(number, vector):
    print(number, (vector + 0).tolist())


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


HOOKED = Shift(2.0)
HOOKED.register_forward_pre_hook(lambda module, args: (args[0] * 2,))
HOOKED.register_forward_hook(lambda module, args, result: result - args[0].flip(0))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, vector):
        context.save_for_backward(vector)
        return vector + 1

    @staticmethod
    def backward(context, gradient):
        return -gradient * context.saved_tensors[0].sign()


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
