"""Capture: an interpreter of Python source that computes what is known, and emits a graph for the rest."""

# The interpreter's modules call each other, and this order lets each finish what it needs at import.
from anabranch.capture import operators  # noqa: F401
from anabranch.capture.driver import Captured, capture_call
from anabranch.capture.models.python_calls import eager
from anabranch.capture.outside import Spec
from anabranch.capture.plan import Plan

__all__ = ["Captured", "Plan", "Spec", "capture_call", "eager"]
