"""Made-up values of a type, for a trial call of Python."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from anabranch import torchlib
from anabranch.ir import Value, sizes

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


def example_of(m: Machine, leaf: Value) -> Any:
    if leaf.is_list:
        return []
    if leaf.is_scalar:
        return m.example(leaf) or leaf.type.kind(1)
    shape = [sizes.substitute(dim, m.outside.examples) for dim in leaf.type.shape]
    return torch.ones(
        [dim if isinstance(dim, int) else 2 for dim in shape],
        dtype=torchlib.to_torch_dtype(leaf.dtype),
        device=leaf.device,
    )
