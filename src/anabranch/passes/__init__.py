"""Purification, and the optimisations of pure modules."""

from anabranch.passes.memory.purify import Purified, purify
from anabranch.passes.pipeline import for_backend, optimise, specialise, strip_marks

__all__ = ["Purified", "for_backend", "optimise", "purify", "specialise", "strip_marks"]
