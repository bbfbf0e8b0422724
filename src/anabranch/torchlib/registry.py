"""Which PyTorch callable has which definition."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from anabranch.torchlib import private

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, slots=True)
class Definition:
    emit: Callable[..., Any]
    name: str
    view: bool = False  # The result may alias an operand. Any other result is made fresh and row-major.
    is_new: bool = False  # Of a view: it is a tensor of its own even where it changes nothing.
    metadata: bool = False  # It reads no element, so its operands need no care.
    widen: bool = False  # It works on float16 and bfloat16 in float32, and rounds once, as eager's kernel does.
    fills: bool = False  # Its draws follow the memory of `out`, which `emit` gets as `into`.
    in_place: bool = False  # The result is written to the first operand.
    in_place_at: int | None = None  # The position of a parameter `inplace`, which `emit` does not take.


DEFINITIONS: dict[Any, Definition] = {}
ON_COMPLEX: dict[str, Callable[..., Any]] = {}  # By the name of a definition: see `on_complex`.
_SUBSTITUTES: dict[Any, Callable[..., Any]] = {}
_NAMESPACES = {
    "torch": torch,
    "Tensor": torch.Tensor,
    "F": torch.nn.functional,
    "nn": private.NN,
    "special": torch.special,
    "linalg": torch.linalg,
    "fft": torch.fft,
    "aten": torch.ops.aten,
}


def define(names: str, **traits: Any) -> Callable[[Function], Function]:
    """Register a definition under names separated by spaces.

    "add" means `torch.add` and `Tensor.add`, where they exist; a prefix, as in "F.relu", picks one namespace. The
    in-place variant of each, `add_`, is derived. Parameters are named as in PyTorch, but `x` stands for `input`.
    """

    def register(emit: Function) -> Function:
        for name in names.split():
            prefix, _, stem = name.rpartition(".")
            definition, found = Definition(emit, stem, **traits), False
            for space in [prefix] if prefix else ["torch", "Tensor"]:
                function = getattr(_NAMESPACES[space], stem, None)
                if callable(function):
                    DEFINITIONS[function], found = replace(definition, in_place_at=_in_place_at(function)), True
                function = getattr(_NAMESPACES[space], stem + "_", None)
                if function is not None and not (definition.view or definition.metadata):
                    DEFINITIONS[function], found = replace(definition, in_place=True), True
            if not found:
                private.missing.append(name)
        return emit

    return register


def on_complex(names: str) -> Callable[[Function], Function]:
    """Register what these definitions do with complex operands. The function gets a definition and its arguments."""

    def register(emit: Function) -> Function:
        ON_COMPLEX.update(dict.fromkeys(names.split(), emit))
        return emit

    return register


def _in_place_at(function: Any) -> int | None:
    if not isinstance(function, types.FunctionType):
        return None
    code = function.__code__
    names = code.co_varnames[: code.co_argcount]
    return names.index("inplace") if "inplace" in names else None


def _find(table: dict[Any, Any], function: Any) -> Any:
    try:
        return table.get(function)
    except TypeError:  # It cannot be hashed.
        return None


def definition_of(function: Any) -> Definition | None:
    return _find(DEFINITIONS, function) or _aten_definition(function)


def _aten_definition(function: Any) -> Definition | None:
    """`torch.ops.aten.add` means what `torch.add` does: the Python bindings are generated from the same schemas."""
    namespace, _, name = (private.library_name(function) or "").partition("::")
    if namespace != "aten" or not private.gives_one_tensor(function):
        return None
    bindings = (getattr(space, name, None) for space in (*private.BINDINGS, torch.ops.aten))
    return _find(DEFINITIONS, next((each for each in bindings if each is not None), None))


def defines(function: Any) -> bool:
    return definition_of(function) is not None


def is_operator(function: Any) -> bool:
    """Whether `call` takes it: it has a definition, or is a tensor operator that can be an opaque node."""
    return defines(function) or private.is_builtin_operator(function) or private.library_name(function) is not None


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", repr(function))
    if getattr(torch.Tensor, name, None) is function:
        return f"Tensor.{name}"
    return private.library_name(function) or f"torch.{name}"


def register_op(op: Any, function: Callable[..., Any] | None = None) -> Any:
    """Define `op` by ordinary PyTorch code, which is captured in its place. Eager calls of `op` do not change.

    `op` is any callable: a `torch.library` operator, a member of `torch.ops`, a function of an extension. Use it as
    `@register_op(op)` or as `register_op(op, function)`, before the first capture that calls `op`.
    """
    if not callable(op):
        raise TypeError(f"register_op takes the operator itself, and {op!r} is not callable")
    if function is None:
        return functools.partial(register_op, op)
    if not callable(function) or function is op:
        raise TypeError(f"the definition of {op!r} must be another callable, not {function!r}")
    _SUBSTITUTES.update(dict.fromkeys(private.spellings(op), function))
    return function


def substitute(function: Any) -> Callable[..., Any] | None:
    """What `register_op` gave for it."""
    if not _SUBSTITUTES:
        return None
    return _find(_SUBSTITUTES, function) or _find(_SUBSTITUTES, private.overload_of(function))
