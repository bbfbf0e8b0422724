"""Reverse-mode automatic differentiation, from pure IR to pure IR.

`activity` finds what needs a gradient, `sweep` and `rules` emit the backward code, and `residuals` saves what that code
reads of the forward pass. The result is ordinary IR, so it is optimised, compiled and differentiated like any other.
`history` makes a module say what each result depends on, so that a call can take its place in PyTorch's autograd graph.
"""

from anabranch.autodiff.expand import expand_gradients
from anabranch.autodiff.flow import Flow
from anabranch.autodiff.history import answer_requires_grad, trace_history
from anabranch.autodiff.overwritten import overwritten
from anabranch.autodiff.split import Split, pullback, split
from anabranch.ir.derivatives import follow_leaves

__all__ = [
    "Flow",
    "Split",
    "answer_requires_grad",
    "expand_gradients",
    "follow_leaves",
    "overwritten",
    "pullback",
    "split",
    "trace_history",
]
