"""PyTorch's public API, defined over the IR. `call` emits the nodes of one PyTorch call into the current builder."""

from anabranch.torchlib import families  # noqa: F401  (importing it fills the registry)
from anabranch.torchlib.context import Mode, Unsupported
from anabranch.torchlib.convert import constant, to_dtype, to_torch_dtype, type_of
from anabranch.torchlib.dispatch import call
from anabranch.torchlib.families.metadata import Size, attribute
from anabranch.torchlib.registry import defines, is_operator, register_op, substitute

__all__ = [
    "Mode",
    "Size",
    "Unsupported",
    "attribute",
    "call",
    "constant",
    "defines",
    "is_operator",
    "register_op",
    "substitute",
    "to_dtype",
    "to_torch_dtype",
    "type_of",
]
