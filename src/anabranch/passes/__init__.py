"""Purification, and the optimisations of pure modules."""

from anabranch.passes.marks import strip_marks
from anabranch.passes.memory.purify import Purified, purify
from anabranch.passes.pipeline import optimise, specialise

__all__ = ["Purified", "optimise", "purify", "specialise", "strip_marks"]
