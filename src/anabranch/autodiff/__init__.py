"""Reverse-mode automatic differentiation, from pure IR to pure IR.

`activity` finds what needs a gradient, `sweep` and `rules` emit the backward code, and `residuals` saves what that code
reads of the forward pass. The result is ordinary IR, so it is optimised, compiled and differentiated like any other.
"""

from anabranch.autodiff.expand import expand_gradients
from anabranch.autodiff.split import Split, pullback, split

__all__ = ["Split", "expand_gradients", "pullback", "split"]
