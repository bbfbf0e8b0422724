"""Asks PyTorch's argument parser whether an operator takes numbers where a call has them.

Definitions treat numbers and tensors alike, and PyTorch does so for some parameters only: `torch.lt(2, x)` is an error.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from anabranch.ir import ListType, ScalarType, Type
from anabranch.torchlib import private
from anabranch.torchlib.arguments import is_number, map_leaves
from anabranch.torchlib.convert import to_torch_dtype


class _ParseOnly(TorchFunctionMode):
    """A mode gets a call after its arguments are parsed, and before any kernel runs."""

    def __torch_function__(self, *call: Any, **named: Any) -> None:
        return None


def _example(type_: Type) -> Any:
    if isinstance(type_, ListType):
        return [_example(type_.item)]
    if isinstance(type_, ScalarType):
        return type_.kind(1)
    return torch.ones([1] * type_.rank, dtype=to_torch_dtype(type_.dtype), device="cpu")


def takes_its_numbers(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if not any(map(is_number, args[:2])) or not private.is_builtin_operator(function):
        return True
    args, kwargs = map_leaves(lambda x: _example(x.type), (args, kwargs))
    try:
        with _ParseOnly():
            function(*args, **kwargs)
    except TypeError:
        return False
    return True
