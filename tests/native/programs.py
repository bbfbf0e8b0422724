"""Captured programs, and their comparison with eager."""

import copy

import pytest
import torch
from native.graphs import counter

import anabranch as ab
from anabranch.backends import native
from anabranch.backends.native import loops


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def outcome(function, arguments):
    try:
        return function(*copy.deepcopy(arguments))
    except (IndexError, RuntimeError) as error:
        return type(error).__name__


def hot(target, *calls):
    """Compare with eager before and after the first call's sizes get their own code, and give that code."""
    program = ab.capture(target, *copy.deepcopy(calls[0]))
    before = counter("ab_live_blocks")
    for arguments in [*[calls[0]] * 5, *calls]:
        got, want = outcome(program, arguments), outcome(target, arguments)
        if isinstance(want, str):
            assert got == want
        else:
            torch.testing.assert_close(got, want, equal_nan=True, rtol=2e-5, atol=2e-5)
    assert counter("ab_live_blocks") == before
    runner = program._executable.runner("torch")
    best = [runner._general[0], *runner._special][-1]
    version = next(version for version in runner._versions if version.pair is best)
    return native.generate(version.module, defined=version.defined)


def statements(generated, kind):
    """Those of one class, in all functions and procedures of the loop IR."""
    program = generated.program
    bodies = [*program.functions.values(), *(procedure.body for procedure in program.procedures)]
    return [each for body in bodies for each in loops.walk(body) if isinstance(each, kind)]


def calls_of(generated, routine):
    return [each for each in statements(generated, loops.Call) if each.routine == routine]


def versioned_loops(generated):
    branches = statements(generated, loops.If)
    return [each for each in branches if [*map(type, each.then)] == [*map(type, each.otherwise)] == [loops.While]]
