"""The derivative of each operation."""

from anabranch.autodiff.rules import (  # noqa: F401
    complex_numbers,
    composites,
    elementwise,
    foreign,
    linalg,
    lists,
    movement,
    reductions,
    taps,
)
from anabranch.autodiff.rules.table import RULES

__all__ = ["RULES"]
