"""How each operation is lowered, by family. Importing this fills `lowering.RULES`."""

from anabranch.backends.native.rules import control, elementwise, lists, movement, products, reductions, scalars

__all__ = ["control", "elementwise", "lists", "movement", "products", "reductions", "scalars"]
