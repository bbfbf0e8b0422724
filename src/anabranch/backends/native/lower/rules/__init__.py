"""How each operation is lowered, by family. Importing this fills `context.RULES`."""
# ruff: noqa: F401

from anabranch.backends.native.lower.context import RULES
from anabranch.backends.native.lower.rules import (
    attention,
    concat,
    control,
    elementwise,
    fourier,
    linalg,
    lists,
    movement,
    products,
    reductions,
    scalars,
    windows,
)
from anabranch.ir import DType, Node, ops


def has_rule(node: Node) -> bool:
    """Whether there is one for these operands. A composite without one is decomposed."""
    if node.op in (
        ops.conv,
        ops.conv_transpose,
        ops.conv_weight_gradient,
        ops.max_pool,
        ops.max_pool_gradient,
        ops.attention,
        ops.attention_gradient,
    ):
        return node.result.dtype is DType.float32 and node.result.rank <= 4
    return node.op.name in RULES
