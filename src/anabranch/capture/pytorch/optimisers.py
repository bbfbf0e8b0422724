"""What `torch.optim` calls that is not Python. The optimisers themselves are interpreted."""

from __future__ import annotations

import functools
import inspect
import types
from typing import TYPE_CHECKING, Any

import torch

from anabranch.capture.builtins import dicts, lists
from anabranch.capture.builtins.registry import DECLINED, builtin
from anabranch.capture.flow import iteration, recursion
from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.heap import blank
from anabranch.capture.interpreter.signals import Restart
from anabranch.capture.interpreter.values import Choice, Closure, Method, is_tensor
from anabranch.capture.prelude import optimisers as prelude
from anabranch.torchlib import private

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_SEPARABLE = ("SGD", "Adam", "Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
_START_SCHEDULER = torch.optim.lr_scheduler.LRScheduler.__init__
_CLAMPS = {"maximum": "clamp_min", "minimum": "clamp_max"}  # These take numbers too, and work in place.


def _step(step: Any, m: Machine, /, optimiser: Any, closure: Any = None) -> Any:
    if not private.gathers_as_stock(type(m.concrete(optimiser))):
        return DECLINED
    return calls.call(m, prelude.step_in_parts, (step, optimiser, closure))


for _name in _SEPARABLE:
    _function = inspect.unwrap(getattr(torch.optim, _name).step)
    builtin(_function)(functools.partial(_step, _function))


@builtin(private.WRAP_STEP)
def _wrap_step(m: Machine, optimiser: Any) -> Any:
    """A graph cannot put a function in a class, so capture does it, once for the process."""
    cls: Any = type(m.concrete(optimiser))
    before = cls.step
    private.WRAP_STEP(blank(cls))
    if cls.step is not before:
        raise Restart
    return DECLINED


@builtin(_START_SCHEDULER)
def _start_scheduler(m: Machine, scheduler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(optimiser := m.concrete(optimizer), torch.optim.Optimizer):
        calls.call(m, prelude.watch_steps, (optimiser,))
    return DECLINED


builtin(prelude.as_written)(lambda m, function, /, *args, **kwargs: recursion.invoke(m, function, args, kwargs))
builtin(prelude.is_settled)(lambda m, value: type(m.refine(value)) is not Choice)
builtin(prelude.is_new)(lambda m, made: m.heap.is_fresh(made))
builtin(types.FunctionType.__get__)(lambda m, f, instance, cls=None: f if instance is None else Method(f, instance))


@builtin(inspect.isgeneratorfunction)
def _is_generator_function(m: Machine, function: Any) -> Any:
    """`torch.enable_grad()(closure)` asks this."""
    function = m.concrete(function)
    return function.code.is_generator if type(function) is Closure else DECLINED


def _items(m: Machine, sequence: Any) -> list[Any]:
    return list(m.concrete(iteration.as_tuple(m, sequence)))


@builtin(private.GROUP_TENSORS)
def _group_by_device_and_dtype(m: Machine, given: Any, with_indices: bool = False) -> Any:
    columns, groups = [_items(m, column) for column in _items(m, given)], dict[Any, list[int]]()
    for place, x in enumerate(map(m.concrete, columns[0])):
        groups.setdefault((torch.device(x.device), getattr(torch, x.dtype.value)), []).append(place)

    def group(places: list[int]) -> Any:
        parts = [lists.new(m, [column[place] for place in places if column]) for column in columns]
        return lists.new(m, parts), lists.new(m, places if with_indices else [])

    return dicts.new(m, {key: group(places) for key, places in groups.items()})


def _for_one(m: Machine, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    stem = name.removesuffix("_")
    if stem == "norm":
        return calls.call(m, torch.linalg.vector_norm, args, kwargs)
    if stem in ("addcmul", "addcdiv") and len(args) > 3:
        args, kwargs = args[:3], {"value": args[3]}
    name = name.replace(stem, _CLAMPS.get(stem, stem))
    return calls.call(m, getattr(torch.Tensor if is_tensor(args[0]) else torch, name), args, kwargs)


def _for_each(name: str, m: Machine, /, *args: Any, **kwargs: Any) -> Any:
    """`torch._foreach_add_(xs, ys)` and its like, as one call for each tensor."""
    given = list(map(m.concrete, args))
    if name.startswith("addc") and len(given) > 3 and is_tensor(given[3]):
        given[3] = m.concrete(calls.method(m, given[3], "tolist"))
    columns = {place: _items(m, x) for place, x in enumerate(given) if isinstance(x, (tuple, list))}
    lengths = set(map(len, columns.values()))
    if len(lengths) != 1 or 0 in lengths:
        m.throw(RuntimeError, "Tensor lists must have the same number of tensors, and at least one")
    rows = ([columns[at][row] if at in columns else x for at, x in enumerate(given)] for row in range(lengths.pop()))
    found = tuple(_for_one(m, name, [m.concrete(row[0]), *row[1:]], kwargs) for row in rows)
    return given[0] if name.endswith("_") else found


for _function, _name in private.FOR_EACH.items():
    if hasattr(torch.Tensor, _name) or _name.removesuffix("_") in _CLAMPS:
        builtin(_function)(functools.partial(_for_each, _name))
