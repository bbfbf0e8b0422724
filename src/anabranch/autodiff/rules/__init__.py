"""The derivative of each operation."""

from anabranch.autodiff.rules import composites, elementwise, foreign, lists, movement, reductions, taps  # noqa: F401
from anabranch.autodiff.rules.table import RULES

__all__ = ["RULES"]
