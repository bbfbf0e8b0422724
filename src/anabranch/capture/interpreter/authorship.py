"""Whose code a function or a class is. Python's and NumPy's own may run at capture time; a program's may not."""

from __future__ import annotations

import enum
import sys
import types
from typing import Any

import numpy as np

_LIBRARIES = frozenset({*sys.stdlib_module_names, "numpy", "torch", "packaging", "typing_extensions"})
_MAKERS = ("__new__", "__init__", "__init_subclass__")


def is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def is_own(value: Any) -> bool:
    """Whether this is a function or a class of the program. `functools.wraps` copies `__module__`, but no globals."""
    if type(value) is types.FunctionType:
        return not is_library(value.__globals__.get("__name__"))
    if type(value) is np.ufunc:
        return value.__name__.endswith("(vectorized)")  # From `np.frompyfunc`.
    return isinstance(value, type) and not (is_library(value.__module__) or value.__module__.startswith("anabranch."))


def defines(value: Any, name: str) -> bool:
    """Whether the attribute comes from a class of the program, and not from a base such as `int` or `Enum`."""
    home = next((cls for cls in type(value).__mro__ if name in vars(cls)), None)
    if home is None or not is_own(home):
        return False
    return not isinstance(value, enum.Enum) or is_own(vars(home)[name]) or not callable(vars(home)[name])


def has_special_methods(value: Any) -> bool:
    """Whether a built-in function that is given this value may call back into the program."""
    if type(value) in (int, float, str, bool):
        return False
    classes = [cls for cls in type(value).__mro__ if is_own(cls)]
    return any(
        name.startswith("__") and name not in _MAKERS and is_own(member) and not isinstance(member, type)
        for cls in classes
        for name, member in vars(cls).items()
    )
