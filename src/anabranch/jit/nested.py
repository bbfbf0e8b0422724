"""What `ab.jit` and `ab.capture` mean when captured code calls them."""

from __future__ import annotations

from typing import Any

from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import replaces
from anabranch.execution.choice import check_backend
from anabranch.jit import capture, jit


@replaces(jit)
def _jit(target: Any = None, *, backend: str = "auto", fallback: bool = False) -> Any:
    """The target becomes part of the graph around it."""
    check_backend(backend)
    if target is not None and (isinstance(target, type) or not callable(target)):
        raise TypeError("jit takes a function, a method or an instance of a module")
    return _jit if target is None else target


@replaces(capture)
def _capture(*args: Any, **kwargs: Any) -> Any:
    intrinsics.refuse("`ab.capture` is called inside code that is being captured")
