"""Purification, and the optimisations of pure modules."""

from anabranch.passes.marks import strip_marks

__all__ = ["strip_marks"]
