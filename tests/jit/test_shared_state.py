"""A call writes only what eager writes, whatever other code does to the same objects meanwhile."""

import collections
import contextlib
import io
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import anabranch as ab

X = torch.ones(2)


def jit(function):
    return ab.jit(function, backend="torch")


@contextlib.contextmanager
def meanwhile(action):
    """Does what another thread might, when the run prints."""

    class Stream(io.StringIO):
        def write(self, text):
            action()

    with contextlib.redirect_stdout(Stream()):
        yield


@pytest.mark.parametrize("reads", [False, True])
def test_state_that_the_path_does_not_assign_is_left_alone(reads):
    holder, table = types.SimpleNamespace(count=0), {"count": 0}

    def function(x):
        print("midway", end="")
        if x.sum() < 0:
            holder.count = holder.count + 1 if reads else 8
            table["count"] = table["count"] + 1 if reads else 8

    compiled = jit(function)
    with meanwhile(lambda: (setattr(holder, "count", 7), table.update(count=7))):
        compiled(X)
    assert (holder.count, table) == (7, {"count": 7})
    compiled(-X)
    assert (holder.count, table, compiled.captures) == (8, {"count": 8}, 1)


@pytest.mark.parametrize("reads", [False, True])
def test_what_others_do_to_a_list_stays(reads):
    log = [0]

    def function(x):
        print("midway", end="")
        log.append(len(log) * 0 + 2 if reads else 2)

    with meanwhile(lambda: (log.append(1), log.__setitem__(0, 5))):
        jit(function)(X)
    assert log == [5, 1, 2]


@pytest.mark.parametrize("log", [[object()] * 50_000, collections.deque(["old"], maxlen=3)])
def test_appending_does_not_look_at_the_list(log):
    def function(x):
        for row in x:
            log.append(f"row {row}")
        return x[5]

    compiled = jit(function)
    for _ in range(2):
        with pytest.raises(IndexError):
            compiled(torch.arange(2))
    assert list(log)[-3:] == ["row 1", "row 0", "row 1"] and compiled.captures == 1
    assert len(compiled._dispatcher.newest.executable.source.main.params) == 1


def test_what_is_written_and_then_read_after_all():
    holder, log = types.SimpleNamespace(last=X), [1]

    def function(x, n):
        for _ in range(n):
            holder.last = x = x * 2
            log.extend([n])
        return holder.last[0], sum(log)

    compiled = jit(function)
    assert [compiled(X, n) for n in (0, 2, 0)] == [(1, 1), (4, 5), (4, 5)] and compiled.captures == 1


def test_a_python_call_shares_what_the_graph_only_writes():
    holder, log = types.SimpleNamespace(), []

    @ab.eager
    def note():
        log.append(("python", holder.stage))
        holder.stage = "noted"

    def function(x):
        y = x * 2
        holder.stage = "begun"
        log.append(y)
        note()
        log.append(3)
        return y

    y = jit(function)(X)
    assert log[0] is y and log[1:] == [("python", "begun"), 3] and holder.stage == "noted"


def test_threads_lose_no_update():
    log, totals, x = [], {"calls": 0}, torch.ones(64, 64)

    def function(x):
        totals["calls"] += 1
        log.append(totals["calls"])
        return (x @ x).sum()

    compiled = jit(function)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(compiled, [x] * 200))
    assert log == list(range(1, 201)) and totals == {"calls": 200}


def test_new_keys_come_in_the_order_of_the_path():
    def function(x, table):
        if x.sum() > 0:
            table["a"], table["b"] = 1, 2
        else:
            table["b"], table["a"] = 1, 2

    compiled, first, second = jit(function), {}, {}
    compiled(X, first), compiled(-X, second)
    assert list(first) == ["a", "b"] and list(second) == ["b", "a"]
