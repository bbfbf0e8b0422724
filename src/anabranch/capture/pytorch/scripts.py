"""Code that PyTorch has compiled or will complete: TorchScript, `torch.fx` and `torch.export`, and lazy modules."""

from __future__ import annotations

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from anabranch.capture.builtins.registry import builtin, replaces
from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import class_of, is_number
from anabranch.capture.python.examples import example_of
from anabranch.capture.python.marked import Marked, ResultUnknown, eager, marked_for
from anabranch.capture.world import patterns
from anabranch.ir.explaining import FromOutside
from anabranch.ir.interface.patterns import build
from anabranch.torchlib import private

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_GIVE_FLOATS = {*map(id, (round, pow, min, max))}


def _scripted(function: Any, args: Any, kwargs: Any) -> Any:
    """While this runs, `torch.jit.is_scripting()` is true."""
    return function(*args, **kwargs)


def _rehearse(m: Machine, marked: Marked, args: Any, kwargs: dict[str, Any]) -> None:
    """Learn the type of the result from a copy, whose buffers may change."""
    module = marked.function if isinstance(marked.function, nn.Module) else None
    trial = Marked(marked.function if module is None else copy.deepcopy(module))
    pattern, leaves = patterns.of_value(m, (args, calls.call(m, dict, (), kwargs)))
    given, named = build(pattern, [example_of(m, leaf) for leaf in leaves])
    try:
        with torch.random.fork_rng(devices=[]):
            trial.call(*given, **named)
    except (RuntimeError, torch.jit.Error) as error:
        raise Refusal("the result of this TorchScript is not known, since it fails on tensors of ones") from error
    marked.results, marked.exact_results = trial.results, trial.exact_results
    marked.writes, marked.has_recorded = trial.writes, True
    weights = () if module is None else module.parameters()
    marked.weights = {id(x): weakref.ref(x) for x in weights}


def as_python(m: Machine, compiled: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call it when the graph runs, as a function marked with `ab.eager` is."""
    m.outside.identify(compiled)
    if (marked := marked_for(compiled)).results.shape is None:
        _rehearse(m, marked, args, kwargs)
    return calls.call(m, eager(compiled), args, kwargs)


@builtin(vars(torch.jit.ScriptFunction)["__call__"])
def _call_function(m: Machine, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The Python that it was made from, if there is any. It gets copies of lists, and floats where it declares them."""
    function = private.python_behind(compiled)
    if function is None:
        return as_python(m, compiled, args, kwargs)
    m.outside.identify(compiled)
    declared = {argument.name: str(argument.type) for argument in compiled.schema.arguments}

    def converted(name: str, value: Any) -> Any:
        value, type_ = m.concrete(value), declared.get(name, "")
        if type_ in ("float", "Optional[float]") and value is not None:
            return calls.call(m, float, (value,))
        return calls.call(m, list, (value,)) if type_.startswith("List[") else value

    names = [*declared, *[""] * len(args)]
    given = tuple(map(converted, names, args))
    named = calls.call(m, dict, (), {name: converted(name, value) for name, value in kwargs.items()})
    return calls.call(m, _scripted, (function, given, named))


@builtin(torch.jit.is_scripting)
def _is_scripting(m: Machine) -> bool:
    return any(activation.function is _scripted for activation in m.activations)


def number_from(m: Machine, function: Any, args: Sequence[Any], result: Any) -> Any:
    """In TorchScript, `round` and `pow` give floats, and so do `min` and `max` of an int and a float."""
    if id(function) not in _GIVE_FLOATS or m.frame.code.is_internal or not _is_scripting(m):
        return result
    if function in (min, max) and not any(class_of(x) is float for x in args):
        return result
    return m.each(result, lambda x: calls.call(m, float, (x,)) if is_number(x) else x)


def _traced_guards(guards: nn.Module, count: int) -> Callable[..., Any]:
    """The checks of an exported module have no source, but `torch.fx` can write one."""
    graph = torch.fx.Graph()
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    inspect.unwrap(guards.forward)(*(torch.fx.Proxy(graph.placeholder(f"x{n}"), tracer) for n in range(count)))
    graph.output(None)
    return torch.fx.GraphModule(guards, graph).forward


def _check_inputs(m: Machine, guards: nn.Module, *args: Any) -> None:
    try:
        traced = _traced_guards(guards, len(args))
    except (torch.fx.proxy.TraceError, TypeError):
        raise Refusal("the conditions that this exported module has for its inputs cannot be captured") from None
    calls.call(m, traced, args)


def stand_in(m: Machine, callee: Any) -> Callable[..., Any] | None:
    """What to call in place of a module that has no Python source."""
    if isinstance(callee, torch.jit.ScriptModule):
        return lambda *args, **kwargs: as_python(m, callee, args, kwargs)
    return functools.partial(_check_inputs, m, callee) if private.checks_exported_inputs(callee) else None


@replaces(private.FX_CALL)
def _call_graph_module(wrapper: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Without the handler, which only prints the generated source around an error."""
    if wrapper.cls_call is not None:
        return wrapper.cls_call(module, *args, **kwargs)
    return super(wrapper.cls, module).__call__(*args, **kwargs)


@builtin(private.INITIALISE_LAZY)
def _initialise(m: Machine, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Under `jit`, the call that makes the parameters runs as Python."""
    name = type(module).__name__
    if m.plan.portable:
        raise Refusal(f"a `{name}` has not made its parameters yet", FromOutside("call the model once beforehand"))
    raise ResultUnknown(name)
