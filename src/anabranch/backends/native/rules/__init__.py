"""How each operation is lowered, by family. Importing this fills `lowering.RULES`."""

from anabranch.backends.native.rules import (
    concat,
    control,
    elementwise,
    lists,
    movement,
    products,
    reductions,
    scalars,
    windows,
)

__all__ = ["concat", "control", "elementwise", "lists", "movement", "products", "reductions", "scalars", "windows"]
