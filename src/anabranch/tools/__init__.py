"""Tools for seeing what the compiler did. Each is imported on first use, so that a saved program needs no PyTorch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anabranch.tools.explanation import explain
    from anabranch.tools.picture import visualize
    from anabranch.tools.profiler import profile
    from anabranch.tools.verification import verify

__all__ = ["explain", "profile", "verify", "visualize"]
_HOMES = {"explain": "explanation", "profile": "profiler", "verify": "verification", "visualize": "picture"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
