"""Random numbers from Python's `random` and from NumPy. Each draw calls the real generator, in program order.

All of `random` is Python on top of three methods, so only those are modelled.
"""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from anabranch.capture.arrays import dispatch, foreign
from anabranch.capture.builtins import numbers
from anabranch.capture.builtins.registry import builtin
from anabranch.capture.flow import failures
from anabranch.capture.interpreter import constants
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.plan import NumPy
from anabranch.ir import FLOAT, INT, Node, Type, Value, as_value, ops

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_TWISTER: Any = random.Random.__base__
_MOST_BITS = 63
# These read or replace a generator's state, or change their argument.
_NO_DRAWS = ("get_state", "set_state", "spawn", "shuffle")


def is_draw(node: Node) -> bool:
    return node.op is ops.opaque and node.attrs["name"].startswith(("random.", "numpy.random."))


def _outside(m: Machine, generator: Any) -> Any:
    if m.heap.is_fresh(generator := m.concrete(generator)):
        raise Refusal("a random generator is made inside the call", "make it outside; the call may seed it")
    m.outside.identify(generator)
    return generator


def _call(m: Machine, method: Callable[..., Any], numbers: Sequence[Any], results: tuple[Type, ...]) -> list[Value]:
    def run(*given: Any) -> list[Any]:
        return [method(*given)][: len(results)]

    operands, name = list(map(as_value, numbers)), f"random.{method.__name__}"
    return failures.emit_effect(m, lambda: ops.opaque(*operands, name=name, function=run, results=results, effect=True))


@builtin(_TWISTER.random)
def _random(m: Machine, generator: Any) -> Value:
    return _call(m, _TWISTER.random.__get__(_outside(m, generator)), [], (FLOAT,))[0]


@builtin(_TWISTER.getrandbits)
def _bits(m: Machine, generator: Any, count: Any) -> Value:
    if m.decide((count := numbers.index(m, count)) < 0):
        m.throw(ValueError, "number of bits must be non-negative")
    m.require(count <= _MOST_BITS, f"a random int of more than {_MOST_BITS} bits is drawn")
    return _call(m, _TWISTER.getrandbits.__get__(_outside(m, generator)), [count], (INT,))[0]


@builtin(_TWISTER.seed)
def _seed(m: Machine, generator: Any, seed: Any = None) -> None:
    method, seed = _TWISTER.seed.__get__(_outside(m, generator)), m.concrete(seed)
    if isinstance(seed, Value) and seed.is_scalar:
        _call(m, method, [seed], ())
    else:
        fixed = functools.partial(method, constants.known(m, seed, "this seed"))
        _call(m, functools.update_wrapper(fixed, method), [], ())


def _valid(value: Any, position: int, real: float | None) -> Any:
    """A parameter of the same type that most distributions take: ints rise, and reals are chances unless given."""
    is_numeric = isinstance(value, int | float | np.number | np.ndarray)
    if not is_numeric or (kind := np.asarray(value).dtype.kind) not in "iuf":
        return value
    number: Any = position + 1 if kind != "f" else real or 1 / (np.size(value) + 1)
    return np.full_like(value, number) if isinstance(value, np.ndarray) else type(value)(number)


def _trial(method: Any, spare: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A draw that shows the type of the result, whether or not the made-up numbers suit the distribution."""
    if method.__name__ == "choice":
        args, kwargs = args[:3], kwargs | {"p": None}

    def draw(values: Sequence[Any]) -> Any:
        values = list(map(foreign.read_only, values))  # So a draw into `out` fails, and is refused.
        return method(spare, *values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    given = [*args, *kwargs.values()]
    for real in (None, 2.0):
        with contextlib.suppress(ValueError):
            return draw([_valid(value, position, real) for position, value in enumerate(given)])
    return draw(given)


class _Draw(foreign.Call):
    has_effect = True

    def __init__(self, m: Machine, method: Any, spare: Any, generator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.method, trial = functools.partial(method, generator), functools.partial(_trial, method, spare)
        trial.__name__ = f"random.{method.__name__}"  # type: ignore[attr-defined]
        super().__init__(m, trial, args, kwargs)

    def _real_function(self) -> Callable[..., Any]:
        return self.method


def _draw_with_numpy(method: Any, spare: Any, m: Machine, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
    m.outside.meets_numpy = True
    if m.plan.numpy is NumPy.CONSTANTS:
        raise Refusal("NumPy draws random numbers in a program whose arrays must be known at capture time")
    draw = _Draw(m, method, spare, _outside(m, generator), *dispatch.concrete_arguments(m, args, kwargs))
    draw.require_no_gradients()
    return draw.emit()


for _spare in (np.random.RandomState(0), np.random.default_rng(0)):
    for _name, _method in vars(type(_spare)).items():
        if callable(_method) and not _name.startswith("_") and _name not in _NO_DRAWS:
            builtin(_method)(functools.partial(_draw_with_numpy, _method, _spare))


def check(m: Machine) -> None:
    """Once the graph is whole. It reads outside objects before its draws, and writes them after."""
    if any(isinstance(x, np.random.BitGenerator) for x, *_ in m.outside.sources.values()):
        for node in filter(is_draw, m.module.walk()):
            m.location = node.location
            raise Refusal("a call that draws random numbers also uses a `bit_generator`")
