"""Functions and classes that the program defines, and the frames in which functions run."""

from __future__ import annotations

import ast
import functools
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from anabranch.capture.builtins import dicts, generated
from anabranch.capture.interpreter import calls, expressions, keywords, statements, variables
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import CONTENTS, MISSING, Cell, Choice, Closure, Frame, class_of
from anabranch.capture.syntax.code import Code, code_of

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


def _closure(m: Machine, code: Code) -> Closure:
    """The fields of a closure are the cells that it shares, by name, and its attributes."""
    made = m.heap.add(Closure(code, m.frame.globals), code)
    for name in code.outer:
        if name not in m.frame.code.bits and (cell := m.heap.read(m.frame, name)) is not MISSING:
            m.heap.write(made, (name,), cell)
    return made


def _decorated(m: Machine, decorators: Sequence[Any], value: Any) -> Any:
    for decorator in reversed(decorators):
        value = calls.call(m, decorator, (value,))
    return value


def function(m: Machine, node: ast.FunctionDef) -> Any:
    decorators = [expressions.evaluate(m, decorator) for decorator in node.decorator_list]
    made, given = _closure(m, m.frame.code.children[node]), node.args
    if given.defaults:
        m.heap.write(made, "__defaults__", tuple(expressions.evaluate(m, value) for value in given.defaults))
    pairs = zip(given.kwonlyargs, given.kw_defaults, strict=True)
    if named := {name.arg: expressions.evaluate(m, value) for name, value in pairs if value}:
        m.heap.write(made, "__kwdefaults__", dicts.new(m, named))
    return _decorated(m, decorators, made)


def new_class(m: Machine, node: ast.ClassDef) -> Any:
    if len(m.scopes) > 1 and m.loops:
        raise Refusal("a class is defined inside a run-time loop", "define it before the loop")
    decorators = [expressions.evaluate(m, decorator) for decorator in node.decorator_list]
    bases = tuple(expressions.evaluate(m, base) for base in node.bases)
    if node.keywords or not all(isinstance(base, type) for base in bases):
        raise Refusal("this class has keywords or special bases", "define it outside the compiled function")
    frame = new_frame(m, _closure(m, m.frame.code.children[node]), (), {})
    within(m, frame, lambda: statements.block(m, node.body))
    members = {name: value for name in frame.code.bits if (value := m.heap.read(frame, name)) is not MISSING}
    members |= {"__module__": frame.globals.get("__name__"), "__annotations__": dict.fromkeys(node.annotated, Any)}  # type: ignore[attr-defined]
    cls = types.new_class(node.name, bases, exec_body=lambda namespace: namespace.update(members))
    m.heap.add(cls)
    if "__class__" in frame.code.cells:
        m.heap.write(m.heap.read(frame, "__class__"), CONTENTS, cls)
    m.heap.fields[id(cls)].update(vars(cls))
    m.heap.born[id(cls)] = 0
    return _decorated(m, decorators, cls)


def new_frame(m: Machine, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Frame:
    fields = {}
    if isinstance(function, Closure):
        code, scope = function.code, function.globals
        fields = {key[0]: cell for key, cell in m.heap.fields[id(function)].items() if type(key) is tuple}
    else:
        scope = function.__globals__
        made = generated.find(function, class_of(args[0])) if args else None
        code, scope = made or (code_of(m.heap.read(function, "__code__"), scope), scope)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            m.outside.source(cell, name)
            fields[name] = cell
    if code.parameters or args or kwargs:
        fields |= _bind(m, function, code, args, kwargs)
    for name in code.cells:
        fields[name] = m.heap.new(
            Cell, {CONTENTS: fields.get(name, MISSING) if name in code.parameters else MISSING}, name
        )
    frame = m.heap.add(Frame(code, scope), code)
    m.heap.fields[id(frame)] = fields
    return frame


def _bind(m: Machine, function: Any, code: Code, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    given, names = code.node.args, code.parameters
    bound = dict(zip(names[: code.positional], args, strict=False))
    extra: dict[str, Any] = {}
    if len(args) > code.positional and not given.vararg:
        m.throw(TypeError, f"{code.name}() takes {code.positional} positional arguments but {len(args)} were given")
    named = names[len(given.posonlyargs) : code.positional + len(given.kwonlyargs)]
    for name, value in kwargs.items():
        if value is MISSING:
            continue
        if name in named and name in bound:
            _reject(m, value, f"{code.name}() got multiple values for argument '{name}'")
        elif name not in named and not given.kwarg:
            _reject(m, value, f"{code.name}() got an unexpected keyword argument '{name}'")
        else:
            (bound if name in named else extra)[name] = value
    for place, name in enumerate(names[: code.positional + len(given.kwonlyargs)]):
        if name not in bound or type(bound[name]) is Choice:
            default = functools.partial(_unpassed, m, function, code, name, place)
            bound[name] = variables.present(m, bound.get(name, MISSING), default)
    if given.vararg:
        bound[given.vararg.arg] = tuple(args[code.positional :])
    if given.kwarg:
        bound[given.kwarg.arg] = keywords.as_dict(m, extra)
    return bound


def _reject(m: Machine, value: Any, message: str) -> None:
    """Raise on the paths that pass this keyword."""
    m.each(value, lambda option: None if option is MISSING else m.throw(TypeError, message))


def _unpassed(m: Machine, function: Any, code: Code, name: str, place: int) -> Any:
    default = _default(m, function, name, place - code.positional)
    return variables.present(
        m, default, lambda: m.throw(TypeError, f"{code.name}() missing a required argument: '{name}'")
    )


def _default(m: Machine, function: Any, name: str, place: int) -> Any:
    defaults = m.heap.read(function, "__defaults__" if place < 0 else "__kwdefaults__")
    if defaults is None or defaults is MISSING:
        return MISSING
    if place < 0:
        return defaults[place] if -place <= len(defaults) else MISSING
    return m.heap.read(defaults, (name,))


def within(m: Machine, frame: Frame, function: Callable[[], Any]) -> Any:
    """Run with `frame` as the current one."""
    outer = m.frame, m.caller, m.location
    m.frame, m.caller = frame, m.location
    m.roots.append(frame)
    try:
        return function()
    except Exception as error:
        m.fail(error)
    finally:
        m.frame, m.caller, m.location = outer
        m.roots.pop()
