"""The program's own code, where it hides behind something that capture would compute at once."""

import decimal
import enum
import fractions
import functools
import inspect
import json
import logging
import logging.handlers
import math
import types

import numpy as np
import pytest
import torch

import anabranch as ab

SETTINGS = {"scale": 1}


def scaled(function):
    @functools.wraps(function)
    def wrapper(x):
        return function(x) * SETTINGS["scale"]

    return wrapper


class Level(enum.IntEnum):
    LOW = 1

    def __str__(self):
        return "low" * SETTINGS["scale"]


class Rate(float):
    def __mul__(self, other):
        return SETTINGS["scale"] * other

    def __bool__(self):
        return SETTINGS["scale"] > 1


class Name(str):
    def __len__(self):
        return SETTINGS["scale"]


class Share(fractions.Fraction):
    def scale(self):
        return SETTINGS["scale"]


class Encoder(json.JSONEncoder):
    def encode(self, value):
        return str(value * SETTINGS["scale"])


LAZY = types.ModuleType("lazy")
LAZY.__getattr__ = lambda name: dict(SETTINGS) if name == "settings" else object.__getattribute__(LAZY, name)
ROOT, MEAN = scaled(math.sqrt), scaled(np.mean)
VECTORISED, LOOKUP = np.vectorize(lambda a, b: a * b * SETTINGS["scale"]), np.vectorize(SETTINGS.get)
RATE, NAME, SHARE = Rate(2), Name("a"), Share(1, 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda: ROOT(4.0),
        lambda: MEAN([1.0, 2.0]),
        lambda: VECTORISED([[1.0], [2.0]], [3, 4]).tolist(),
        lambda: LOOKUP(["scale"]).tolist(),
        lambda: np.vectorize(lambda a: SETTINGS["scale"] if a else 0.5, otypes=[float])([0, 1]).tolist(),
        lambda: np.vectorize(lambda at: "ab" * SETTINGS["scale"] * at)([1, 2]).tolist(),
        lambda: np.vectorize(lambda a, b: divmod(a * SETTINGS["scale"], b), excluded={"b"})([5, 7], b=2)[0].tolist(),
        lambda: VECTORISED(np.arange(100), 2).sum(),
        lambda: str(Level.LOW),
        lambda: "%s" % Level.LOW,
        lambda: RATE * 3,
        lambda: 1 if RATE else 2,
        lambda: len(NAME),
        lambda: SHARE.scale(),
        lambda: json.dumps(1, cls=Encoder),
        lambda: LAZY.settings["scale"],
    ],
)
def test_it_sees_a_setting_change(function, monkeypatch):
    compiled = ab.jit(function, backend="torch")
    for scale in (1, 2, 3):
        monkeypatch.setitem(SETTINGS, "scale", scale)
        assert compiled() == function()


@pytest.mark.parametrize(
    "make",
    [
        lambda: Name("a"),
        lambda: Share(1, 2),
        lambda: type("Amount", (decimal.Decimal,), {})(1),
        lambda: np.ones(2).view(type("Tagged", (np.ndarray,), {})),
    ],
)
def test_attributes_of_a_value(make):
    value = make()
    compiled = ab.jit(lambda value: (value.weight, len(value.tags)), backend="torch")
    value.weight, value.tags = 1, []
    assert compiled(value) == (1, 0)
    value.tags.append("a")
    assert compiled(value) == (1, 1)
    value.weight = 2
    assert compiled(value) == (2, 1)


def test_what_cannot_be_followed_is_refused():
    pair = type("Pair", (tuple,), {})((1, 2))
    pair.weight = 3
    with pytest.raises(ab.CaptureError, match="attributes of its own"):
        ab.jit(lambda pair: pair.weight)(pair)
    ufunc = np.frompyfunc(lambda a: a * SETTINGS["scale"], 1, 1)
    with pytest.raises(ab.CaptureError, match="not Python code"):
        ab.jit(lambda: ufunc(2))()
    logger = type("Loud", (logging.Logger,), {"_log": lambda *args: None})("loud")
    with pytest.raises(ab.CaptureError, match="`_log`"):
        ab.jit(lambda: logger.warning("a"))()


def test_a_default_that_keeps_changing_is_in_the_signature():
    def step(rate=0):
        pass

    compiled = ab.jit(lambda: inspect.signature(step).parameters["rate"].default, backend="torch")
    for rate in range(4):
        step.__defaults__ = (rate,)
        assert compiled() == rate


def test_the_text_of_an_array_follows_the_print_options():
    compiled = ab.jit(lambda: len(str(np.array([1 / 3]))), backend="torch")
    for precision in (2, 4):
        with np.printoptions(precision=precision):
            assert compiled() == precision + 4


def test_a_logger_that_is_not_registered_gets_its_messages():
    logger, handler = logging.Logger("own"), logging.handlers.BufferingHandler(10)
    logger.addHandler(handler)
    ab.jit(lambda x: logger.warning("sum %s", x.sum().item()))(torch.ones(2))
    assert [record.getMessage() for record in handler.buffer] == ["sum 2.0"]
