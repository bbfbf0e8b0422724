"""The native back end: a whole pure module, control flow included, as generated C. See docs/native.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anabranch.backends.native.compile import Generated, generate, obstacles
    from anabranch.backends.native.host.tiers import Runner, compile_module

__all__ = ["Generated", "Runner", "compile_module", "generate", "obstacles"]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that a build can start without them."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "host.tiers" if name in ("Runner", "compile_module") else "compile"
    return getattr(importlib.import_module(f"{__name__}.{home}"), name)
