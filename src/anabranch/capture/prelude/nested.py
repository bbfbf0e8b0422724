"""The nested tensor that `TransformerEncoder` makes of a padded batch at inference, and unpacks after its layers."""

from __future__ import annotations

from typing import Any

import torch

from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import replaces
from anabranch.torchlib import Unsupported, private

_KEY_PADDING = 1  # The kind of mask.
_NOT_STOCK = (
    "`TransformerEncoder` passes a nested tensor to a layer that has hooks or is not the stock one; "
    "build it with `enable_nested_tensor=False`"
)


class NestedTensor:
    """It stays padded, and does only what the stock layers ask of it."""

    is_nested = True
    requires_grad = False

    def __init__(self, padded: torch.Tensor, padding: torch.Tensor) -> None:
        self.padded, self.padding = padded, padding
        self.dtype, self.device = padded.dtype, padded.device

    def dim(self) -> int:
        return 3

    def to_padded_tensor(self, value: float, size: Any = None) -> torch.Tensor:
        if size is None or size != self.padded.shape:
            self.refuse()
        if self.padding.all():
            raise RuntimeError("to_padded_tensor: at least one constituent tensor should have non-zero numel")
        return self.padded.masked_fill(self.padding.unsqueeze(2), value)

    @classmethod
    def __torch_function__(cls, *call: Any) -> Any:
        raise Unsupported(_NOT_STOCK)

    def refuse(self, *args: Any) -> Any:
        intrinsics.refuse(_NOT_STOCK)

    __getattr__ = __getitem__ = __iter__ = __len__ = __neg__ = __matmul__ = __truediv__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __repr__ = refuse


@replaces(private.NESTED_FROM_MASK)
def _nest(t: torch.Tensor, mask: torch.Tensor, mask_check: bool = True) -> NestedTensor:
    """Each row keeps as many of its first elements as the mask has true ones."""
    if mask.shape != t.shape[:2]:
        raise RuntimeError("Mask size should match input size")
    padding = torch.arange(t.size(1), device=t.device) >= mask.sum(1, keepdim=True)
    if mask_check and (padding == mask).any():
        raise RuntimeError("Mask must be left-aligned without gaps")
    return NestedTensor(t.masked_fill(padding.unsqueeze(2), 0), padding)


@replaces(getattr(torch, private.FUSED_ENCODER_LAYER, object()))
def _encoder_layer(src: Any, *args: Any, **kwargs: Any) -> Any:
    kernel = getattr(torch.ops.aten, private.FUSED_ENCODER_LAYER)
    if not src.is_nested:
        return kernel(src, *args, **kwargs)
    return NestedTensor(kernel(src.padded, *args[:-2], src.padding, _KEY_PADDING), src.padding)
