"""Parts of the standard library that are written in C, or that look too deeply into Python to be interpreted."""

from __future__ import annotations

import bisect
import collections
import functools
import heapq
import itertools
import math
import operator
import statistics
import sys
import types
from typing import Any

from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import methods, replaces, unwraps
from anabranch.capture.prelude import containers, iterables
from anabranch.ir.floats import halves

# Methods of classes, which are new objects at each access, by the class's own entry.
CLASS_METHODS = {
    vars(dict)["fromkeys"]: containers.from_keys,
    vars(collections.OrderedDict)["fromkeys"]: containers.from_keys,
    vars(itertools.chain)["from_iterable"]: lambda cls, values: iterables.flattened(iter(values)),
}


@replaces(divmod)
def _divmod(a: Any, b: Any) -> Any:
    return a // b, a % b


@replaces(pow)
def _pow(base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return base**exp
    result, base = 1 % mod, base % mod
    while exp > 0:
        result, base, exp = result * base % mod if exp % 2 else result, base * base % mod, exp // 2
    return result


@replaces(round)
def _round(number: Any, ndigits: int) -> Any:
    """Python rounds the exact decimal value, so the error of the scaling decides what looks like a tie."""
    if ndigits not in range(16):
        intrinsics.refuse("`round` of a run-time number takes 0 to 15 digits")
    scale = 10.0**ndigits
    scaled = number * scale
    if not isinstance(number, float) or not abs(scaled) < 2.0**52:
        return +number
    (a, b), (c, d) = halves(number), halves(scale)
    error, whole = a * c - scaled + a * d + b * c + b * d, float(round(scaled))
    if abs(scaled - whole) == 0.5 and error != 0:
        whole = scaled + math.copysign(0.5, error)
    return math.copysign(whole / scale, number)


@replaces(math.isnan)
def _isnan(x: Any) -> bool:
    return float(x) != float(x)


@replaces(math.isinf)
def _isinf(x: Any) -> bool:
    return abs(float(x)) == math.inf


@replaces(math.isfinite)
def _isfinite(x: Any) -> bool:
    return abs(float(x)) < math.inf


@replaces(math.isclose)
def _isclose(a: Any, b: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> bool:
    a, b = float(a), float(b)
    return a == b or (math.isfinite(a - b) and abs(a - b) <= max(rel_tol * max(abs(a), abs(b)), abs_tol))


@replaces(math.gcd)
def _gcd(*numbers: Any) -> int:
    a = 0
    for b in numbers:
        b = abs(operator.index(b))
        while b:
            a, b = b, a % b
    return a


@replaces(math.lcm)
def _lcm(a: Any, b: Any) -> int:
    return abs(a * b) // _gcd(a, b) if a and b else 0


@replaces(math.factorial)
def _factorial(n: Any) -> int:
    if n < 0:
        raise ValueError("factorial() not defined for negative values")
    return math.prod(range(2, n + 1))


@replaces(math.isqrt)
def _isqrt(n: Any) -> int:
    root = int(math.sqrt(n))
    return root - 1 if root * root > n else root


def _exact_total(values: list[float]) -> float:
    """The sum, which is rounded only at the end. Until then it is kept as parts that share no bits."""
    parts: list[float] = []
    for value in values:
        errors = []
        for part in parts:
            total = value + part
            share = total - value
            if error := (value - (total - share)) + (part - share):
                errors.append(error)
            value = total
        intrinsics.require(math.isfinite(value), "the sum in `statistics.mean` passes the range of a float")
        errors.append(value)
        parts = errors
    return sum(parts, 0.0)


@replaces(statistics.mean)
def _mean(data: Any) -> Any:
    """Python computes it in fractions, so a first quotient of floats is corrected by its exact remainder."""
    values = list(data)
    if not values:
        raise statistics.StatisticsError("mean requires at least one data point")
    total, count = sum(values), len(values)
    if isinstance(total, int):
        return total // count if total % count == 0 else total / count
    if not isinstance(total, float):
        intrinsics.refuse("`statistics.mean` is given run-time values that are no Python numbers")
    if unbounded := [value for value in values if not math.isfinite(value)]:
        return sum(unbounded, 0.0)
    floats = [float(value) for value in values]
    first = _exact_total(floats) / count
    return first + _exact_total(floats + [-first] * count) / count


@replaces(statistics.median)
def _median(data: Any) -> Any:
    values = sorted(data)
    if not values:
        raise statistics.StatisticsError("no median for empty data")
    middle = len(values) // 2
    return values[middle] if len(values) % 2 else (values[middle - 1] + values[middle]) / 2


@replaces(math.radians)
def _radians(x: Any) -> float:
    return float(x) * (math.pi / 180)


@replaces(math.degrees)
def _degrees(x: Any) -> float:
    return float(x) * (180 / math.pi)


@replaces(int.bit_length)
def _bit_length(n: int) -> int:
    n, count = abs(n), 0
    while n:
        n, count = n // 2, count + 1
    return count


@replaces(float.is_integer)
def _is_integer(x: float) -> bool:
    return math.isfinite(x) and x % 1.0 == 0.0


replaces(*methods("is_integer", int))(lambda n: True)
replaces(*methods("is_none", operator))(lambda x: x is None)
replaces(*methods("is_not_none", operator))(lambda x: x is not None)


@replaces(operator.not_)
def _not(x: Any) -> bool:
    return not x


@replaces(operator.itemgetter)
def _itemgetter(*keys: Any) -> Any:
    return lambda x: x[keys[0]] if len(keys) == 1 else tuple([x[key] for key in keys])


@replaces(operator.attrgetter)
def _attrgetter(path: str, /, *others: str) -> Any:
    def follow(x: Any, names: str) -> Any:
        return functools.reduce(getattr, names.split("."), x)

    return lambda x: tuple([follow(x, names) for names in (path, *others)]) if others else follow(x, path)


@replaces(operator.methodcaller)
def _methodcaller(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return lambda x: getattr(x, name)(*args, **kwargs)


def arguments_of(getter: Any) -> tuple[Any, ...]:
    return getter.__reduce__()[1]


@replaces(operator.itemgetter.__call__, operator.attrgetter.__call__)
def _call_getter(getter: Any, x: Any) -> Any:
    """For one from outside the call."""
    return type(getter)(*intrinsics.answer_of(arguments_of, getter))(x)


class _Compared:
    def __init__(self, obj: Any, compare: Any) -> None:
        self.obj, self.compare = obj, compare

    def __lt__(self, other: Any) -> Any:
        return self.compare(self.obj, other.obj) < 0

    def __gt__(self, other: Any) -> Any:
        return self.compare(self.obj, other.obj) > 0

    def __le__(self, other: Any) -> Any:
        return self.compare(self.obj, other.obj) <= 0

    def __ge__(self, other: Any) -> Any:
        return self.compare(self.obj, other.obj) >= 0

    def __eq__(self, other: Any) -> Any:
        return self.compare(self.obj, other.obj) == 0


@replaces(functools.cmp_to_key)
def _cmp_to_key(mycmp: Any) -> Any:
    return lambda obj: _Compared(obj, mycmp)


@replaces(bisect.bisect_right)
def _bisect_right(a: Any, x: Any, lo: int = 0, hi: Any = None, *, key: Any = None) -> int:
    return _bisect(a, lambda item: x < (item if key is None else key(item)), lo, hi)


@replaces(bisect.bisect_left)
def _bisect_left(a: Any, x: Any, lo: int = 0, hi: Any = None, *, key: Any = None) -> int:
    return _bisect(a, lambda item: not (item if key is None else key(item)) < x, lo, hi)


def _bisect(items: Any, is_beyond: Any, low: int, high: Any) -> int:
    if low < 0:
        raise ValueError("lo must be non-negative")
    high = len(items) if high is None or high == -1 else high
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if is_beyond(items[middle]) else (middle + 1, high)
    return low


@replaces(bisect.insort_right)
def _insort_right(a: Any, x: Any, lo: int = 0, hi: Any = None, *, key: Any = None) -> None:
    a.insert(_bisect_right(a, x if key is None else key(x), lo, hi, key=key), x)


@replaces(bisect.insort_left)
def _insort_left(a: Any, x: Any, lo: int = 0, hi: Any = None, *, key: Any = None) -> None:
    a.insert(_bisect_left(a, x if key is None else key(x), lo, hi, key=key), x)


def _rise(heap: Any, position: int, item: Any, root: int = 0) -> None:
    while position > root and item < heap[(position - 1) // 2]:
        heap[position] = heap[(position - 1) // 2]
        position = (position - 1) // 2
    heap[position] = item


@replaces(heapq.heappush)
def _heappush(heap: Any, item: Any) -> None:
    heap.append(item)
    _rise(heap, len(heap) - 1, item)


@replaces(heapq.heappop)
def _heappop(heap: Any) -> Any:
    last = heap.pop()
    return _heapreplace(heap, last) if heap else last


@replaces(heapq.heapreplace)
def _heapreplace(heap: Any, item: Any) -> Any:
    top = heap[0]
    _settle(heap, 0, item)
    return top


@replaces(heapq.heappushpop)
def _heappushpop(heap: Any, item: Any) -> Any:
    return _heapreplace(heap, item) if heap and heap[0] < item else item


@replaces(heapq.heapify)
def _heapify(heap: Any) -> None:
    for root in range(len(heap) // 2 - 1, -1, -1):
        _settle(heap, root, heap[root])


@replaces(heapq.nsmallest)
def _smallest(n: int, iterable: Any, key: Any = None) -> list[Any]:
    return sorted(iterable, key=key)[:n] if n > 0 else []


@replaces(heapq.nlargest)
def _largest(n: int, iterable: Any, key: Any = None) -> list[Any]:
    return sorted(iterable, key=key, reverse=True)[:n] if n > 0 else []


def _settle(heap: Any, root: int, item: Any) -> None:
    """The hole sinks to a leaf and the item rises from there, so the heap ends as CPython's does."""
    hole = root
    while (child := 2 * hole + 1) < len(heap):
        if child + 1 < len(heap) and not heap[child] < heap[child + 1]:
            child += 1
        heap[hole], hole = heap[child], child
    _rise(heap, hole, item, root)


@replaces(vars(collections)["_count_elements"])
def _count_elements(counts: Any, values: Any) -> None:
    for value in values:
        counts[value] = counts.get(value, 0) + 1


@replaces(types.SimpleNamespace.__eq__)
def _same_namespace(space: Any, other: Any) -> Any:
    return vars(space) == vars(other) if isinstance(other, types.SimpleNamespace) else NotImplemented


@replaces(types.SimpleNamespace.__ne__)
def _other_namespace(space: Any, other: Any) -> bool:
    return not space == other


@replaces(types.SimpleNamespace.__init__)
def _namespace(space: Any, /, **named: Any) -> None:
    vars(space).update(named)


_PLACEHOLDER = getattr(functools, "Placeholder", object())


@replaces(functools.partial)
def _partial(function: Any, /, *args: Any, **keywords: Any) -> Any:
    if any(x is _PLACEHOLDER for x in (*args[-1:], *keywords.values())):
        raise TypeError("a Placeholder is the last argument, or a keyword argument")
    made: Any = object.__new__(functools.partial)
    made.func, made.args, made.keywords = function, args, keywords
    return made


@replaces(functools.partial.__call__)
def _call_partial(partial: Any, /, *args: Any, **keywords: Any) -> Any:
    bound: tuple[Any, ...] = ()
    for value in partial.args:
        if value is _PLACEHOLDER:
            if not args:
                raise TypeError("missing positional arguments in 'partial' call")
            value, args = args[0], args[1:]
        bound += (value,)
    return partial.func(*bound, *args, **{**partial.keywords, **keywords})


@replaces(*methods("__get__", functools.partial))
def _bind_partial(partial: Any, instance: Any, owner: Any = None) -> Any:
    return partial if instance is None or sys.version_info < (3, 14) else types.MethodType(partial, instance)


@unwraps(functools.singledispatch(len))
def _dispatching(dispatch: Any) -> Any:
    return lambda first, /, *args, **named: intrinsics.answer_of(dispatch, first.__class__)(first, *args, **named)


def is_instance_of_any(value: Any, classes: tuple[Any, ...]) -> bool:
    return any(isinstance(value, cls) for cls in classes)


def is_instance_by(test: Any, value: Any, cls: Any) -> bool:
    return type(value) is cls or bool(test(cls, value))


@replaces(sys.exc_info)
def _exc_info() -> tuple[Any, Any, Any]:
    error = sys.exception()
    return (None, None, None) if error is None else (type(error), error, error.__traceback__)


@replaces(functools.update_wrapper)
def _update_wrapper(wrapper: Any, wrapped: Any, assigned: Any = (), updated: Any = ()) -> Any:
    for name in ("__name__", "__qualname__", "__doc__"):
        if hasattr(wrapped, name):
            setattr(wrapper, name, getattr(wrapped, name))
    wrapper.__wrapped__ = wrapped
    return wrapper
