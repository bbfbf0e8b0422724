"""From a captured module to a flat call that treats its tensors as eager PyTorch does."""

from anabranch.execution.choice import BACKENDS
from anabranch.execution.executable import Executable
from anabranch.execution.lowering import Lowered, lower

__all__ = ["BACKENDS", "Executable", "Lowered", "lower"]
