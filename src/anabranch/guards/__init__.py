"""Guards: what must hold of a call's arguments and surroundings for a captured graph to serve it.

A guard is data: a path to a value, and a predicate. `python` checks a set of them, and `native` does so in C.
"""

from anabranch.guards.model import Checker, Guard, Guards, Path, Predicate

__all__ = ["Checker", "Guard", "Guards", "Path", "Predicate"]
