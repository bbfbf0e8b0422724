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
    sampling,
    scalars,
    windows,
)
from anabranch.ir import DType, Node, ops

# The operations that only the runtime's kernels for float32 carry out.
_MOST_AXES = {
    **dict.fromkeys((ops.conv, ops.conv_transpose, ops.conv_weight_gradient), 5),
    **dict.fromkeys((ops.max_pool, ops.max_pool_gradient, ops.attention, ops.attention_gradient), 4),
    **dict.fromkeys((ops.bilinear, ops.bilinear_transpose, ops.bilinear_slopes), 4),
}


def has_rule(node: Node) -> bool:
    """Whether there is one for these operands. A composite without one is decomposed."""
    if node.op is ops.gelu_slope:
        return node.result.dtype is DType.float32
    if node.op in _MOST_AXES:
        return node.result.dtype is DType.float32 and node.result.rank <= _MOST_AXES[node.op]
    return node.op.name in RULES
