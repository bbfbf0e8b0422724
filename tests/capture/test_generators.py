"""Generators: cleaning up when they are dropped, their results, and `yield from`."""

import contextlib
import itertools
import sys

import pytest
import torch
from support import agree

import anabranch as ab


def counts():
    return [(0,), (1,), (3,), (7,)]


def noisy(n):
    try:
        for i in range(n):  # noqa: UP028
            yield i
    finally:
        print("closed")


def relay(n):
    for i in noisy(n):
        yield i * 2
        if i == 4:
            break
    print("relayed")


def as_an_argument(n):
    first = next(noisy(n), None)
    print("after")
    return first, any(i > 1 for i in noisy(n)), list(itertools.islice(noisy(n), 2))


def as_a_variable(n):
    def first():
        items = noisy(n)
        found = next(items, -1)
        print("still open")
        return found

    return first(), print("after")


def left_by_break(n):
    for i, j in enumerate(noisy(n)):
        if i == 2:
            break
        print(j)
    print("after")


def left_by_an_exception(n):
    for i in noisy(n):
        if i == 2:
            raise ValueError(i)


def left_inside_a_generator(n):
    return list(relay(n))


def closed_by_hand(n):
    plain = (i for i in range(n))
    plain.close()
    with contextlib.closing(noisy(n)) as items:
        next(items, None)
    return list(plain), list(items)


def holds_a_mode(n):
    def steps():
        with torch.no_grad():
            yield torch.is_grad_enabled()

    with torch.enable_grad():
        return next(steps()), torch.is_grad_enabled()


def returns_a_value(n):
    def inner():
        yield 1
        return n * 10

    def outer():
        total = yield from inner()
        yield total
        return (yield from inner())

    items = outer()
    seen = next(items), next(items), next(items)
    try:
        next(items)
    except StopIteration as stop:
        return seen, stop.value


def delegates_in_a_loop(n):
    def inner():
        yield from range(n)
        return n * 10

    def outer():
        total = yield from inner()
        yield total

    return list(outer())


def passes_on_what_it_is_given(n):
    def inner():
        got = yield 0
        try:
            yield got + 1
        except KeyError:
            got = -got
        yield got

    def outer():
        yield from inner()

    items = outer()
    return next(items), items.send(n), items.throw(KeyError)


def lets_stop_iteration_escape(n):
    def pairs(items):
        while True:
            yield next(items), next(items)

    return list(pairs(iter(range(n))))


def is_sent_a_value_too_soon(n):
    return noisy(n).send(n)


def ignores_closing(n):
    def stubborn():
        try:
            yield 1
        except GeneratorExit:
            pass
        yield 2

    items = stubborn()
    next(items)
    items.close()


def returns_as_it_is_closed(n):
    def counter():
        try:
            yield
        except GeneratorExit:
            return n

    items = counter()
    next(items)
    assert items.close() == (n if sys.version_info >= (3, 13) else None)


@pytest.mark.parametrize(
    "program",
    [
        *(as_an_argument, as_a_variable, left_by_break, left_by_an_exception, left_inside_a_generator),
        *(closed_by_hand, holds_a_mode, returns_a_value, passes_on_what_it_is_given, lets_stop_iteration_escape),
        *(delegates_in_a_loop, is_sent_a_value_too_soon, ignores_closing, returns_as_it_is_closed),
    ],
)
def test_as_in_eager(program):
    agree(program, counts)


@pytest.mark.parametrize("count", [lambda n: 2, lambda n: n])
def test_a_generator_that_is_lost_in_another_way_is_refused(count):
    def rebinds(n):
        items = noisy(count(n))
        first = next(items)
        items = None
        return first

    with pytest.raises(ab.CaptureError, match=r"(?s)generator is dropped.*yield i"):
        ab.jit(rebinds, backend="torch")(2)


@pytest.mark.parametrize("count", [5, 100])
def test_a_generator_over_known_items_and_the_rows_of_a_tensor_is_unrolled(count):
    steps = [torch.nn.Threshold(i / 8, -i) for i in range(count)]

    def mix(weights):
        return sum(weight * step(weight) for weight, step in zip(weights, steps))

    agree(mix, lambda: [(torch.rand(n),) for n in (count, 0, 3, count + 2)])
    assert "loop" not in {node.op.name for node in ab.capture(mix, torch.ones(count)).module.walk()}


def total(items):
    found = 0
    for item in items:
        found = found + item
    return found


def sums_of_sums(n):
    x = torch.arange(8.0)
    return sum(sum(sum(x[i] * j * k for k in range(i)) for i in range(j)) for j in range(n))


def quantifiers_in_quantifiers(n):
    every = all(all(i + j < 9 for i in range(n)) for j in range(n))
    return every, any(any(i * j == 4 for i in range(n)) for j in range(n))


def lists_of_lists(n):
    return list(list(i + j for i in range(j)) for j in range(n))


def own_consumer_of_maps(n):
    return total(map(lambda j: total(map(lambda i: i * j, range(n))), range(n)))


@pytest.mark.parametrize("function", [sums_of_sums, quantifiers_in_quantifiers, lists_of_lists, own_consumer_of_maps])
def test_a_function_that_consumes_a_generator_which_calls_it_again_is_no_recursion(function):
    agree(function, counts)
