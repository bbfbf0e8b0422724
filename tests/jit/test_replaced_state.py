"""State that each call uses, and then replaces by a new object like the first."""

import collections
import copy
import types

import numpy as np
import pytest
import torch

import anabranch as ab


def fills_a_dict(state, x):
    state.kept["sum"] = x.sum().item()
    total, state.kept = sum(state.kept.values()), {}
    return total


def fills_a_default_dict(state, x):
    state.kept["sums"].append(x.sum().item())
    full, state.kept = state.kept, collections.defaultdict(list)
    return full


def reads_a_list(state, x):
    count, state.kept = len(state.kept), []
    return count


def reads_an_object(state, x):
    count, state.kept = state.kept.count, types.SimpleNamespace(count=0)
    return count


FIRST = {
    fills_a_dict: {},
    fills_a_default_dict: collections.defaultdict(list),
    reads_a_list: [],
    reads_an_object: types.SimpleNamespace(count=0),
}


def play(program, state, wrap):
    function, seen = wrap(lambda x: program(state, x)), []
    for step in range(4):
        before = state.kept
        result = function(torch.ones(2) * step)
        seen.append(copy.deepcopy((result, result is before, before, vars(state))))
    return function, seen


def jit(function):
    return ab.jit(function, backend="torch")


@pytest.mark.parametrize("program", FIRST)
def test_one_capture_serves_all_calls(program):
    (_, want), (compiled, got) = (
        play(program, types.SimpleNamespace(kept=copy.copy(FIRST[program])), wrap) for wrap in (lambda f: f, jit)
    )
    assert got == want and compiled.captures == 1


def test_the_first_object_may_have_another_name():
    def program(state, x):
        return fills_a_dict(state, x), len(state.other)

    def made():
        return types.SimpleNamespace(**dict.fromkeys(["kept", "other"], {}))

    assert play(program, made(), jit)[1] == play(program, made(), lambda f: f)[1]


def test_an_object_inside_it_may_have_another_name():
    def program(state, x):
        state.kept["log"].append(1)
        state.kept = {"log": []}
        return len(state.other)

    def made():
        log = []
        return types.SimpleNamespace(kept={"log": log}, other=log)

    assert play(program, made(), jit)[1] == play(program, made(), lambda f: f)[1]


def test_the_caller_may_give_it_another_name_later():
    def program(x):
        is_same, state.kept = state.kept is state.other, {"sum": x.sum()}
        return is_same

    state, compiled = types.SimpleNamespace(kept={"sum": torch.zeros(())}, other={}), jit(program)
    assert not compiled(torch.ones(2)) and not compiled(torch.ones(2))
    state.other = state.kept
    assert compiled(torch.ones(2))


def test_a_sorted_list_of_scores_and_names():
    state = types.SimpleNamespace()

    def f(score):
        if not hasattr(state, "best"):
            state.best, state.count = [], 0
        state.count += 1
        state.best.append((score, f"run{state.count}"))
        state.best.sort()

    compiled = ab.jit(f, backend="torch")
    for score in (3.0, 1.0, 2.0):
        compiled(score)
    assert state.best == [(1.0, "run2"), (2.0, "run3"), (3.0, "run1")]


def test_an_array_that_the_first_call_makes():
    state = types.SimpleNamespace(total=None)

    def f(a):
        if state.total is None:
            state.total = np.zeros(2)
        state.total += a

    compiled = ab.jit(f, backend="torch")
    for _ in range(3):
        compiled(np.arange(2.0))
    assert state.total.tolist() == [0, 3]
