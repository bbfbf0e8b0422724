"""What exceptions carry, and the errors of Anabranch that a program must not catch."""

import math

import pytest
import torch
from support import agree

import anabranch as ab


def chain(error):
    if error is not None:
        return type(error), error.args, error.__suppress_context__, chain(error.__cause__), chain(error.__context__)


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_exceptions_are_chained(backend):
    def wrap(n):
        try:
            raise KeyError(n)
        except KeyError as error:
            if n == 0:
                raise ValueError("cause") from error
            if n == 1:
                raise ValueError("none") from None
            if n == 2:
                raise
            raise ValueError("context")

    compiled = ab.jit(wrap, backend=backend)
    for n in range(4):
        with pytest.raises((KeyError, ValueError)) as want:
            wrap(n)
        with pytest.raises(want.type) as got:
            compiled(n)
        assert chain(got.value) == chain(want.value)


def test_the_program_reads_the_chain():
    def inspect(x):
        try:
            try:
                return x[2].item()
            except IndexError as error:
                raise KeyError("short") from error
        except KeyError as error:
            return f"{error}", type(error.__cause__) is IndexError, error.__context__ is error.__cause__

    agree(inspect)


def test_built_in_fields_are_set():
    agree(lambda n: (StopIteration(n).value, SystemExit(n).code, ImportError("no", name="m").name), lambda: [(3,)])


@pytest.mark.parametrize("read", [lambda e: e.args[0], lambda e: e.args[0] + 1, lambda e: f"{e}"])
def test_only_the_path_that_needs_an_unknown_message_is_refused(read):
    def code(x):
        try:
            if x[0] < 0:
                raise KeyError(3)
        except LookupError as error:
            return read(error)
        return 0

    compiled = agree(code)
    with pytest.raises(ab.CaptureError, match="message of an error"):
        compiled(torch.ones(0))


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_a_complex_power_cannot_be_caught(backend):
    def power(x, y):
        try:
            return x**y
        except Exception:
            return None

    calls = [(4.0, 0.5), (-2.0, 3.0), (0.0, -1.0), (-math.inf, 0.5), (-2.0, math.inf)]
    with pytest.raises(ab.CaptureError, match=r"(?s)complex.*return x\*\*y"):
        agree(power, lambda: calls, backend)(-4.0, 0.5)


def test_a_long_constant_is_no_overflow_of_the_program():
    def scale(n):
        try:
            return n * 2**70 if n < 0 else 1
        except OverflowError:
            return 0

    with pytest.raises(ab.CaptureError, match="more than 64 bits"):
        agree(scale, lambda: [(1,)])(-1)
