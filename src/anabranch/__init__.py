"""Anabranch compiles ordinary PyTorch code, control flow included, to one static graph."""

from __future__ import annotations

import importlib
import sys
import types
from typing import TYPE_CHECKING, Any

from anabranch.errors import (
    BackendError,
    BuildError,
    CaptureError,
    Error,
    ExportError,
    InputError,
    InternalWarning,
    LoadError,
)
from anabranch.settings import get_num_threads, set_fast_random, set_num_threads

if TYPE_CHECKING:
    from anabranch.background import wait_for_compilation
    from anabranch.capture import Spec, eager
    from anabranch.jit import capture, jit
    from anabranch.program import Program, load
    from anabranch.tools import explain, profile, verify, visualize
    from anabranch.torchlib import register_op
    from anabranch.transforms.gradients import grad, value_and_grad
    from anabranch.transforms.rows import batch, cond_rows, switch_rows

__version__ = "0.1.0"
__all__ = [
    "BackendError",
    "BuildError",
    "CaptureError",
    "Error",
    "ExportError",
    "InputError",
    "InternalWarning",
    "LoadError",
    "Program",
    "Spec",
    "batch",
    "capture",
    "cond_rows",
    "eager",
    "explain",
    "get_num_threads",
    "grad",
    "jit",
    "load",
    "profile",
    "register_op",
    "set_fast_random",
    "set_num_threads",
    "switch_rows",
    "value_and_grad",
    "verify",
    "visualize",
    "wait_for_compilation",
]
# Imported on first use, so that a saved program runs without PyTorch.
_HOMES = {
    **dict.fromkeys(("Spec", "eager"), "capture"),
    **dict.fromkeys(("capture", "jit"), "jit"),
    **dict.fromkeys(("grad", "value_and_grad"), "transforms.gradients"),
    **dict.fromkeys(("batch", "cond_rows", "switch_rows"), "transforms.rows"),
    **dict.fromkeys(("Program", "load"), "program"),
    **dict.fromkeys(("explain", "profile", "verify", "visualize"), "tools"),
    "register_op": "torchlib",
    "wait_for_compilation": "background",
}


class _Package(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'anabranch' has no attribute {name!r}")
        found = vars(self)[name] = getattr(importlib.import_module(f"anabranch.{_HOMES[name]}"), name)
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the packages `capture` and `jit` must not hide the functions of the same names.
        if not (name in _HOMES and isinstance(value, types.ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return __all__


sys.modules[__name__].__class__ = _Package
