"""Random numbers from Python's `random` and from NumPy. Each draw calls the real generator, in program order.

All of `random` is Python on top of three methods, so only those are modelled.
"""

from __future__ import annotations

import copy
import functools
import random
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from anabranch.capture.arrays import dispatch, foreign
from anabranch.capture.builtins import numbers
from anabranch.capture.builtins.registry import DECLINED, builtin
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


class _Draw(foreign.Call):
    """The trial draws from a copy of the generator."""

    has_effect = True

    def __init__(self, m: Machine, generator: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.method, spare = getattr(generator, name), getattr(copy.deepcopy(generator), name)

        def tried(*args: Any, **kwargs: Any) -> Any:
            if name == "choice":  # The numbers of a trial are no probabilities.
                return spare(*args[:3], **kwargs | {"p": None})
            return spare(*args, **kwargs)

        tried.__name__ = f"random.{name}"
        super().__init__(m, tried, args, kwargs)

    def _real_function(self) -> Callable[..., Any]:
        return self.method


def _draw_with_numpy(name: str, m: Machine, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
    m.outside.meets_numpy = True
    if m.plan.numpy is NumPy.CONSTANTS:
        raise Refusal("NumPy draws random numbers in a program whose arrays must be known at capture time")
    args, kwargs = dispatch.concrete_arguments(m, args, kwargs)
    draw = _Draw(m, _outside(m, generator), name, args, kwargs)
    draw.require_no_gradients()
    return DECLINED if draw.writes else draw.emit()


for _cls in (np.random.RandomState, np.random.Generator):
    for _name, _method in vars(_cls).items():
        if callable(_method) and not _name.startswith("_") and _name not in _NO_DRAWS:
            builtin(_method)(functools.partial(_draw_with_numpy, _name))
