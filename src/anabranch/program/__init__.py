"""A captured or loaded program: one self-contained graph, with its weights and state."""

from anabranch.program.program import Program, load

__all__ = ["Program", "load"]
