"""The native back end: a whole pure module, control flow included, as generated C. See docs/native.md."""

from anabranch.backends.native.generation import Generated, generate, obstacles
from anabranch.backends.native.runner import Runner, compile_module

__all__ = ["Generated", "Runner", "compile_module", "generate", "obstacles"]
