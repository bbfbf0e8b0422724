"""Graphs built by hand, and their comparison with the torch executor."""

import ctypes

import torch

from anabranch import passes
from anabranch.backends import native
from anabranch.backends import torch as reference
from anabranch.backends.native.build import link
from anabranch.ir import Builder, DType, ListType, ScalarType, TensorType, structure


def type_of(x):
    """With no size known."""
    if isinstance(x, torch.Tensor):
        return TensorType(DType(str(x.dtype).removeprefix("torch.")), (None,) * x.ndim)
    return ListType(type_of(x[0])) if isinstance(x, list) else ScalarType(type(x))


def build(body, *examples):
    with Builder() as builder:
        structure.function("main", [type_of(x) for x in examples], body)
    return passes.strip_marks(builder.module)


def outcome(runner, inputs):
    try:
        return list(runner(inputs))
    except Exception as error:
        return type(error)


def assert_same(got, want):
    if isinstance(want, type) or isinstance(got, type):
        assert got is want
        return
    for place, (a, b) in enumerate(zip(got, want, strict=True)):
        assert type(a) is type(b)
        torch.testing.assert_close(a, b, equal_nan=True, rtol=2e-5, atol=2e-5, msg=lambda text: f"{place}: {text}")


def agree(body, *calls, specialised=True):
    """The general code on every call, then the code for the first call's sizes. Nothing may stay allocated."""
    module = build(body, *calls[0])
    runner, expected = native.compile_module(module), reference.compile_module(module)
    before = counter("ab_live_blocks")
    runner._count = lambda *_: None
    for inputs in calls:
        assert_same(outcome(runner, inputs), outcome(expected, inputs))
    if specialised:
        runner.specialise(calls[0])
        assert_same(outcome(runner, calls[0]), outcome(expected, calls[0]))
    assert counter("ab_live_blocks") == before
    return runner


def counter(name):
    return ctypes.CFUNCTYPE(ctypes.c_int64)((name, link.load_shared("memory.c")))()
