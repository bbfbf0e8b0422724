"""A `torch.Generator` that the call makes or is given. Its state is a tensor, which each draw takes and gives."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from anabranch import torchlib
from anabranch.capture.builtins import numbers
from anabranch.capture.builtins.registry import DECLINED, builtin
from anabranch.capture.interpreter.signals import Refusal, Restart
from anabranch.capture.interpreter.values import Entity, class_of
from anabranch.guards import Predicate
from anabranch.ir import DType, TensorType, Value, ops
from anabranch.ir.interface.slots import Accessor

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

# The graph holds the bits in which a state differs from this one. The zeros or ones of a trial run stand for this one.
_NEW_STATE = torch.Generator().get_state()
STATE = Accessor("state", lambda x: x.get_state() ^ _NEW_STATE, lambda x, state: x.set_state(state ^ _NEW_STATE))


class RandomGenerator(Entity):
    """It has the field `STATE`."""

    stands_for = torch.Generator


def _can_be_held(generator: Any) -> bool:
    is_own = type(generator) is torch.Generator and generator is not torch.default_generator
    return is_own and generator.device.type == "cpu"


def has_state_in_graph(m: Machine, generator: Any) -> bool:
    """One from outside is a constant of its draws, until it is seeded or turns out to be another one each time."""
    if type(generator) is not torch.Generator:
        return type(generator) is RandomGenerator
    outside, source = m.outside, m.outside.source(generator)
    others = [x for x, *_ in outside.sources.values() if type(x) is torch.Generator]
    for other in (x for x in (*others, torch.default_generator) if x is not generator):
        outside.tell_apart(generator, other)
    if source.label not in m.plan.varying or not _can_be_held(generator):
        outside.guard(source, Predicate.IS, generator, "has another value")
        return False
    outside.guard(source.attribute("device"), Predicate.EQUALS, generator.device)
    return True


@builtin(torch.Generator)
def _new(m: Machine, device: Any = "cpu") -> RandomGenerator:
    if torch.device(m.concrete(device)).type != "cpu":
        raise Refusal("a generator is made for another device than the CPU", "make it outside the call")
    state = ops.full(0, len(_NEW_STATE), dtype=DType.uint8, device="cpu")
    return m.heap.new(RandomGenerator, {STATE: state, "device": torch.device("cpu")})


def _seeded_state(seed: int) -> list[torch.Tensor]:
    return [torch.Generator().manual_seed(seed).get_state() ^ _NEW_STATE]


@builtin(torch.Generator.manual_seed)
def _manual_seed(m: Machine, generator: Any, seed: Any) -> Any:
    if not has_state_in_graph(m, generator := m.concrete(generator)):
        if _can_be_held(generator):
            m.plan.varying.add(m.outside.source(generator).label)
            raise Restart
        return DECLINED
    if (kind := class_of(m.concrete(seed))) is not int:
        m.throw(RuntimeError, f"manual_seed expected a long, but got {kind.__name__}")
    seed, results = numbers.index(m, seed), (TensorType(DType.uint8, (len(_NEW_STATE),), "cpu"),)
    operands = [seed] if type(seed) is Value else []
    run = _seeded_state if operands else functools.partial(_seeded_state, seed)
    (state,) = m.emit(lambda: ops.opaque(*operands, name="manual_seed", function=run, results=results, effect=False))
    m.heap.write(generator, STATE, state)
    return generator


def draw(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], mode: torchlib.Mode) -> tuple[Any, Value]:
    """`torchlib.call`, where the first argument is the state of a generator. Gives the result and the next state."""

    @functools.wraps(function, assigned=("__name__",), updated=())
    def from_state(state: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        generator = torch.Generator().set_state(_NEW_STATE if state.all() else state ^ _NEW_STATE)
        return function(*args, **kwargs, generator=generator), generator.get_state() ^ _NEW_STATE

    result, state = torchlib.call(from_state, args, kwargs, mode)
    return result, ops.reshape(state, len(_NEW_STATE))
