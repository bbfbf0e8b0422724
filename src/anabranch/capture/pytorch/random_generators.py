"""A `torch.Generator` that the call makes. Its state is a tensor, which each draw takes and gives as an opaque call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from anabranch import torchlib
from anabranch.capture.builtins import numbers
from anabranch.capture.builtins.registry import DECLINED, builtin
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import Entity, class_of
from anabranch.ir import DType, TensorType, Value, ops

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

# The graph holds the bits in which a state differs from this one. The zeros or ones of a trial run stand for this one.
_NEW_STATE = torch.Generator().get_state()


class RandomGenerator(Entity):
    """It has the field "state"."""

    stands_for = torch.Generator


@builtin(torch.Generator)
def _new(m: Machine, device: Any = "cpu") -> RandomGenerator:
    if torch.device(m.concrete(device)).type != "cpu":
        raise Refusal("a generator is made for another device than the CPU", "make it outside the call")
    state = ops.full(0, len(_NEW_STATE), dtype=DType.uint8, device="cpu")
    return m.heap.new(RandomGenerator, {"state": state, "device": torch.device("cpu")})


def _seeded_state(seed: int) -> list[torch.Tensor]:
    return [torch.Generator().manual_seed(seed).get_state() ^ _NEW_STATE]


@builtin(torch.Generator.manual_seed)
def _manual_seed(m: Machine, generator: Any, seed: Any) -> Any:
    if type(generator := m.concrete(generator)) is not RandomGenerator:
        return DECLINED
    if (kind := class_of(m.concrete(seed))) is not int:
        m.throw(RuntimeError, f"manual_seed expected a long, but got {kind.__name__}")
    seed, results = numbers.index(m, seed), (TensorType(DType.uint8, (len(_NEW_STATE),), "cpu"),)
    operands = [seed] if type(seed) is Value else []
    run = _seeded_state if operands else functools.partial(_seeded_state, seed)
    (state,) = m.emit(lambda: ops.opaque(*operands, name="manual_seed", function=run, results=results, effect=False))
    m.heap.write(generator, "state", state)
    return generator


def draw(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], mode: torchlib.Mode) -> tuple[Any, Value]:
    """`torchlib.call`, where the first argument is the state of a generator. Gives the result and the next state."""

    @functools.wraps(function, assigned=("__name__",), updated=())
    def from_state(state: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        generator = torch.Generator().set_state(_NEW_STATE if state.all() else state ^ _NEW_STATE)
        return function(*args, **kwargs, generator=generator), generator.get_state() ^ _NEW_STATE

    result, state = torchlib.call(from_state, args, kwargs, mode)
    return result, ops.reshape(state, len(_NEW_STATE))
