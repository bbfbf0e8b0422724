"""Python constants other than numbers and strings, spelled so that another process can make them again.

A spelling is the name of a maker and its arguments. The makers are a closed list, and none imports or calls
anything that a spelling names.
"""

from __future__ import annotations

import builtins
import enum
import functools
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from anabranch import errors
from anabranch.ir.dtypes import DType
from anabranch.ir.interface.patterns import MISSING

_ENUM_BASES: dict[str, Any] = {"": enum.Enum, "int": enum.IntEnum, "str": enum.StrEnum}


@dataclass(frozen=True, repr=False)
class Foreign:
    """A `torch.dtype` or `torch.device`, where PyTorch is not installed."""

    maker: str
    name: str

    def __repr__(self) -> str:
        return f"torch.{self.name}" if self.maker == "torch_dtype" else self.name


def optional_torch() -> Any:
    """PyTorch, imported if need be, or None where it is not installed."""
    if "torch" in sys.modules:
        return sys.modules["torch"]
    try:
        return importlib.import_module("torch")
    except ImportError:
        return None


def is_error(name: str) -> bool:
    found = getattr(builtins, name, None)
    return isinstance(found, type) and issubclass(found, BaseException)


def origin(cls: type | None) -> tuple[str, ...]:
    """The library in which `library_class` finds this class again, or nothing."""
    library = cls.__module__.partition(".")[0] if cls else ""
    return (library,) if cls and library_class(cls.__name__, library) is cls else ()


def library_class(name: str, library: str) -> type | None:
    if library == "anabranch":
        found = vars(errors).get(name)
        return found if isinstance(found, type) else None
    return torch_class(name) if library == "torch" else None


def torch_class(name: str) -> type | None:
    """`torch.Size`, `LinAlgError` or a class of `torch.return_types`, where PyTorch is installed."""
    torch = optional_torch()
    if torch and name == torch.linalg.LinAlgError.__name__:
        return torch.linalg.LinAlgError
    found = torch and (torch.Size if name == "Size" else vars(torch.return_types).get(name))
    return found if isinstance(found, type) and issubclass(found, tuple) else None


def spell(value: Any) -> tuple[str, tuple[Any, ...]] | None:
    """The maker and the arguments for `value`, or None if it has no spelling."""
    cls, torch = type(value), sys.modules.get("torch")
    if value is MISSING or value is Ellipsis:
        return "missing" if value is MISSING else "ellipsis", ()
    if cls is int:
        return "integer", (hex(value),)
    if cls is bytes:
        return "bytes", (value.hex(),)
    if cls is complex:
        return "complex", (value.real, value.imag)
    if cls in (range, slice):
        return cls.__name__, (value.start, value.stop, value.step)
    if cls in (list, set, frozenset, dict):
        return f"{cls.__name__}_of", tuple(value.items() if cls is dict else value)
    if isinstance(value, np.generic) and value.dtype.name in DType.__members__:
        return "numpy_scalar", (value.dtype.name, value.item())
    if cls is Foreign:
        return value.maker, (value.name,)
    if isinstance(value, enum.Enum) and cls.__members__.get(value.name) is value:
        base = "int" if isinstance(value, int) else "str" if isinstance(value, str) else ""
        return "member", (cls.__name__, base, tuple((k, v.value) for k, v in cls.__members__.items()), value.name)
    if torch is not None and cls in (torch.dtype, torch.device):
        name = str(value).removeprefix("torch.")
        return (f"torch_{cls.__name__}", (name,)) if cls is torch.device or name in DType.__members__ else None
    if torch is not None and cls is torch.Size:
        return "torch_size", tuple(value)
    return None


def _torch_dtype(name: str) -> Any:
    torch = optional_torch()
    return getattr(torch, DType(name).value) if torch else Foreign("torch_dtype", DType(name).value)


def _torch_device(name: str) -> Any:
    torch = optional_torch()
    return torch.device(name) if torch else Foreign("torch_device", str(name))


@functools.cache
def _enumeration(name: str, base: str, members: tuple[tuple[str, Any], ...]) -> Any:
    if not all(key.isidentifier() and not key.startswith("_") for key, _ in members):
        raise ValueError(f"{members} are not the members of an enumeration")
    return _ENUM_BASES[base](name, members)


def is_stand_in_for(wanted: Any, value: Any) -> bool:
    """Whether `wanted` is a member that a spelling of the caller's own `value` made."""
    if not (isinstance(wanted, enum.Enum) and isinstance(value, enum.Enum) and type(wanted).__module__ == __name__):
        return False
    return spell(wanted) == spell(value)


MAKERS: dict[str, Callable[..., Any]] = {
    "missing": lambda: MISSING,
    "ellipsis": lambda: Ellipsis,
    "integer": lambda digits: int(digits, 16),
    "bytes": bytes.fromhex,
    "complex": complex,
    "range": range,
    "slice": slice,
    "list_of": lambda *items: list(items),
    "set_of": lambda *items: set(items),
    "frozenset_of": lambda *items: frozenset(items),
    "dict_of": lambda *pairs: dict(pairs),
    "numpy_scalar": lambda name, number: DType(name).numpy.type(number),
    "member": lambda name, base, members, member: _enumeration(name, base, members)[member],
    "torch_dtype": _torch_dtype,
    "torch_device": _torch_device,
    "torch_size": lambda *items: (torch_class("Size") or tuple)(items),
}
