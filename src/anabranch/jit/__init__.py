"""The entry points that take PyTorch code."""

from anabranch.jit.compiled import jit
from anabranch.jit.programs import capture

__all__ = ["capture", "jit"]
