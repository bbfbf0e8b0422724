"""Source for the methods that `dataclasses` and `namedtuple` write, and whose text they do not keep."""

from __future__ import annotations

import ast
import dataclasses
import sys
import types
from typing import Any

from anabranch.capture.syntax.code import Code
from anabranch.capture.syntax.desugar import desugar

_ORDERINGS = {"__eq__": "==", "__lt__": "<", "__le__": "<=", "__gt__": ">", "__ge__": ">="}
_made: dict[types.FunctionType, tuple[Code, dict[str, Any]] | None] = {}


def _dataclass_of(function: types.FunctionType, receiver: type) -> Any:
    """The namespace of the class that the method was made for. The method may have been wrapped since."""
    made_for = (cls for cls in receiver.__mro__ if function.__qualname__ == f"{cls.__qualname__}.{function.__name__}")
    return next((vars(cls) for cls in made_for if "__dataclass_fields__" in vars(cls)), None)


def _parameters(function: types.FunctionType) -> str:
    code = function.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return ", ".join(
        [*names[: code.co_argcount], *(["*"] if code.co_kwonlyargcount else []), *names[code.co_argcount :]]
    )


def _initialiser(function: types.FunctionType, space: Any, scope: dict[str, Any]) -> list[str]:
    owner, lines, passed = function.__code__.co_varnames[0], [], []
    every = space["__dataclass_fields__"]
    stored = {field.name for field in dataclasses.fields(type("Fields", (), {"__dataclass_fields__": every}))}
    code = function.__code__
    given = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    defaults = dict(zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False))
    defaults |= function.__kwdefaults__ or {}
    for place, (name, field) in enumerate(every.items()):
        value = name
        if name not in stored:
            passed += [name] * (name in given)
            continue
        if field.default_factory is not dataclasses.MISSING:
            scope[f"_make_{place}_"], scope[f"_absent_{place}_"] = field.default_factory, defaults.get(name)
            value = f"_make_{place}_() if {name} is _absent_{place}_ else {name}" if field.init else f"_make_{place}_()"
        elif not field.init:
            if "__slots__" not in space or field.default is dataclasses.MISSING:
                continue
            scope[value := f"_default_{place}_"] = field.default
        frozen = "__setattr__" in code.co_names
        lines.append(f"_set_({owner}, {name!r}, {value})" if frozen else f"{owner}.{name} = {value}")
    if "__post_init__" in code.co_names:
        lines.append(f"{owner}.__post_init__({', '.join(passed)})")
    return lines or ["pass"]


def _body(function: types.FunctionType, receiver: type, scope: dict[str, Any]) -> list[str] | None:
    name, code = function.__name__, function.__code__
    if name == "__new__" and code.co_varnames[:1] == ("_cls",):
        return [f"return _new_(_cls, ({''.join(f'{field}, ' for field in code.co_varnames[1:])}))"]
    space = _dataclass_of(function, receiver)
    if space is None:
        return None
    if name == "__init__":
        return _initialiser(function, space, scope)
    fields = dataclasses.fields(type("Fields", (), {"__dataclass_fields__": space["__dataclass_fields__"]}))
    if name == "__eq__" and sys.version_info >= (3, 13):  # Field by field, where earlier releases compare tuples.
        test = " and ".join(f"self.{field.name} == other.{field.name}" for field in fields if field.compare) or "True"
        return [f"return self is other or ({test} if other.__class__ is self.__class__ else NotImplemented)"]
    if name in _ORDERINGS:
        row = "(" + "".join(f"{{0}}.{field.name}, " for field in fields if field.compare) + ")"
        test = f"{row.format('self')} {_ORDERINGS[name]} {row.format('other')}"
        return [f"return {test} if other.__class__ is self.__class__ else NotImplemented"]
    if name == "__hash__":
        hashed = (field.name for field in fields if (field.compare if field.hash is None else field.hash))
        return [f"return hash(({''.join(f'self.{each}, ' for each in hashed)}))"]
    if name in ("__setattr__", "__delattr__"):
        verb = "assign to" if name == "__setattr__" else "delete"
        return [f"raise _frozen_(f'cannot {verb} field {{name!r}}')"]
    return None


def _generate(function: types.FunctionType, receiver: type) -> tuple[Code, dict[str, Any]] | None:
    scope = {"_set_": object.__setattr__, "_new_": tuple.__new__, "_frozen_": dataclasses.FrozenInstanceError}
    lines = _body(function, receiver, scope)
    if lines is None:
        return None
    # Only identifiers that Python has already compiled go into this text.
    tree = ast.parse(f"def {function.__name__}({_parameters(function)}):\n    " + "\n    ".join(lines))
    return Code(desugar(tree.body[0], ""), "<anabranch>"), scope  # type: ignore[arg-type]


def find(function: types.FunctionType, receiver: type) -> tuple[Code, dict[str, Any]] | None:
    """The code and the globals, if this is such a method of the class of its first argument."""
    code = function.__code__
    if code.co_filename != "<string>" or not code.co_qualname.startswith(("__create_fn__", "<lambda>")):
        return None
    if function not in _made:
        _made[function] = _generate(function, receiver)
    return _made[function]
