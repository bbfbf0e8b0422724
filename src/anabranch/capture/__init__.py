"""Capture: an interpreter of Python source that computes what is known, and emits a graph for the rest."""

# The interpreter's modules call each other, and this order lets each finish what it needs at import.
from anabranch.capture.driver import Captured, capture_call
from anabranch.capture.interpreter import operators  # noqa: F401
from anabranch.capture.plan import Plan
from anabranch.capture.python.marked import eager
from anabranch.capture.world.outside import Spec

__all__ = ["Captured", "Plan", "Spec", "capture_call", "eager"]
