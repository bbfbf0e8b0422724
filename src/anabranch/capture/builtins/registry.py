"""Tables of callables, by id. They are looked up in this order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

PURE: dict[int, Any] = {}  # Computed at capture time when all arguments are known.
INSPECTORS: dict[int, Any] = {}  # The same, and any outside object counts as known.
BUILTINS: dict[int, Callable[..., Any]] = {}  # Called with the machine, inside an operation.
SUBSTITUTES: dict[int, Callable[..., Any]] = {}  # Python code that is interpreted instead.
MAKERS: dict[int, Callable[..., Any]] = {}  # By the id of a code object: see `unwraps`.
DECLINED = object()  # From a builtin: it does not cover this call.
_registered: list[Any] = []  # Keeps the ids valid.


def _register(table: dict[int, Any], targets: tuple[Any, ...]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _registered.extend(targets)
        table.update(dict.fromkeys(map(id, targets), function))
        return function

    return register


def builtin(*targets: Any) -> Callable[[Function], Function]:
    return _register(BUILTINS, targets)


def replaces(*targets: Any) -> Callable[[Function], Function]:
    return _register(SUBSTITUTES, targets)


def unwraps(example: Any) -> Callable[[Function], Function]:
    """For all closures with the code of this one. The function makes a substitute from their variables, by name."""
    return _register(MAKERS, (example.__code__,))


def pure(*targets: Any) -> None:
    PURE.update((id(target), target) for target in targets)


def inspects(*targets: Any) -> None:
    INSPECTORS.update((id(target), target) for target in targets)


def methods(name: str, *classes: Any) -> list[Any]:
    """The function of this name in each class or module that has one, in this release of Python."""
    return [vars(cls)[name] for cls in classes if name in vars(cls)]
