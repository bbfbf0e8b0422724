"""The operations of `ir.ops.inputs` on PyTorch tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anabranch.backends.torch import kernels
from anabranch.backends.torch.ownership import allocates
from anabranch.ir import Module, Node, Value, ops
from anabranch.ir.interface.nested import leaves
from anabranch.ir.rewrite import Rewriter


class Memory(dict[tuple[int, ...], list[Tensor]]):
    """The tensors of the written inputs, by the `inputs` of a node and then by handle."""

    def __init__(self, inputs: Sequence[Any], inference: bool) -> None:
        self.inputs, self.inference = inputs, inference  # Whether the caller is in inference mode.

    def __missing__(self, places: tuple[int, ...]) -> list[Tensor]:
        self[places] = found = [x for place in places for x in leaves(self.inputs[place])]
        return found

    def load(self, places: tuple[int, ...], handle: int, *shape: int) -> Tensor:
        x = self[places][handle]
        return x if x.dim() == len(shape) else x.view(shape)

    def overwrite(self, places: tuple[int, ...], combine: str, handle: int, *operands: Any) -> None:
        with torch.inference_mode() if self.inference else contextlib.nullcontext():
            _store(self[places][handle], combine, *operands)


class _SnapshotRemover(Rewriter):
    def node(self, node: Node, operands: list[Value]) -> Sequence[Any]:
        if node.op is not ops.snapshot:
            return super().node(node, operands)
        made = operands[0].node
        while made is not None and made.op.view:
            made = made.operands[0].node
        return operands if operands[0].is_scalar or (made and allocates(made)) else super().node(node, operands)


def without_needless_snapshots(module: Module) -> Module:
    """This executor computes each value where it stands, so only what may be a view of an input needs a copy."""
    return _SnapshotRemover(module).run() if any(node.op is ops.snapshot for node in module.walk()) else module


def copy_of(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.clone()


def _store(x: Tensor, combine: str, value: Tensor, start: int | Tensor | None = None, *strides: int) -> None:
    value = value.clone() if value.untyped_storage() is x.untyped_storage() else value
    if start is None:
        x.copy_(value if value.dim() == x.dim() else value.reshape(x.shape))
    elif isinstance(start, int) and min(strides, default=0) >= 0:
        value = value[tuple(slice(None if step else 1) for step in strides)] if 0 in strides else value  # It is a fill.
        x.as_strided(value.shape, strides, x.storage_offset() + (start if value.numel() else 0)).copy_(value)
    else:
        _scatter(x.view(-1), combine, value, torch.as_tensor(start, device=x.device), strides)


def _scatter(flat: Tensor, combine: str, value: Tensor, places: Tensor, strides: Sequence[int]) -> None:
    for size, stride in zip(value.shape[places.dim() :], strides, strict=True):
        places = places.unsqueeze(-1) + torch.arange(size, device=flat.device) * stride
    kernels.index_put(flat, value.reshape(-1), (places.reshape(-1),), combine, True, RuntimeError)
