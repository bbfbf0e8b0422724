"""The habits of older PyTorch code: `Variable`, shapes that change in place, and TorchScript."""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch
from torch.autograd import Variable

from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import replaces
from anabranch.torchlib import private


@replaces(Variable)
def _variable(data: Any = None, requires_grad: bool = False, volatile: bool = False, name: Any = None) -> Any:
    if volatile:
        warnings.warn("volatile was removed and now has no effect. Use `with torch.no_grad():` instead.", stacklevel=1)
    if volatile and requires_grad:
        raise ValueError("Variable can't be volatile and require_grad at the same time!")
    if data is not None and not isinstance(data, torch.Tensor):
        raise TypeError(f"Variable data has to be a tensor, but got {type(data).__name__}")
    made = torch.empty(0) if data is None else data.detach()
    return made.requires_grad_() if requires_grad else made


def _in_place(name: str) -> None:
    view = getattr(torch.Tensor, name)

    @replaces(getattr(torch.Tensor, f"{name}_"))
    def changed(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return intrinsics.become(x, view(x, *args, **kwargs))


for _name in ("squeeze", "unsqueeze", "t", "transpose", "swapaxes", "swapdims"):
    _in_place(_name)


@replaces(torch.Tensor.resize_)
def _resize(x: torch.Tensor, *sizes: Any) -> Any:
    shape = [int(size) for size in (sizes[0] if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)) else sizes)]
    if x.requires_grad:
        raise RuntimeError("cannot resize variables that require grad")
    count, is_same = math.prod(shape), x.shape == tuple(shape)
    if intrinsics.keeps_shape(is_same):
        return x
    if x.numel() == 0:
        return intrinsics.become(x, x.new_empty(shape), True)
    intrinsics.require(is_same or intrinsics.is_whole(x), "`resize_` is called on a view, whose storage it would show")
    if count <= x.numel():
        return intrinsics.become(x, x.view(shape) if is_same else x.reshape(-1)[:count].view(shape))
    return intrinsics.become(x, torch.cat([x.reshape(-1), x.new_empty(count - x.numel())]).view(shape), True)


@replaces(torch.Tensor.resize_as_, torch.resize_as_)
def _resize_as(x: torch.Tensor, the_template: torch.Tensor) -> Any:
    return _resize(x, the_template.shape)


@replaces(torch.Tensor.set_)
def _set(x: torch.Tensor, source: Any) -> Any:
    if not isinstance(source, torch.Tensor) or x.requires_grad or source.requires_grad or source.dtype is not x.dtype:
        intrinsics.refuse("`set_` takes only a tensor of the same dtype, and neither may require grad")
    return intrinsics.become(x, source.detach())


# What `torch.onnx.operators` gave code that was to be traced.
replaces(private.RESHAPE_FROM_TENSOR)(lambda x, shape: x.reshape(shape.tolist()))
replaces(private.SHAPE_AS_TENSOR)(lambda x: torch.tensor(x.shape, dtype=torch.int64, device="cpu"))
