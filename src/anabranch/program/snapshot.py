"""Takes a program's own copy of the values that it reads from outside its arguments.

What no call can change becomes constants of the graph. The rest is state: further inputs, kept between calls.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from anabranch.errors import CaptureError
from anabranch.ir import ListType, Module, TensorType, Type, Value, ops
from anabranch.ir.interface.arrays import to_array
from anabranch.ir.interface.nested import leaves, map_typed
from anabranch.ir.interface.signature import Carry, Signature
from anabranch.passes.freeze import freeze_inputs
from anabranch.passes.memory.strides.strided import Strided, channels_last


def _storage(tensor: Any) -> tuple[Any, int]:
    return tensor.device, tensor.untyped_storage().data_ptr() if tensor.data_ptr() else id(tensor)


class _Constants:
    """Copies each weight once, however many names it has, with its axes in the order that they have in memory."""

    def __init__(self) -> None:
        self.arrays: dict[Any, np.ndarray] = {}

    @staticmethod
    def order(tensor: Any) -> list[int]:
        return sorted(range(tensor.ndim), key=lambda axis: (-tensor.stride(axis), -tensor.size(axis)))

    @staticmethod
    def key(tensor: Any) -> Any:
        lazy = tensor.is_conj(), tensor.is_neg()
        return _storage(tensor), tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride(), lazy

    def tensor(self, tensor: Any, type_: TensorType) -> Value:
        is_last = tensor.ndim in (4, 5) and Strided(0, tensor.shape, tensor.stride()).is_channels_last()
        order = list(channels_last(tensor.ndim)) if is_last else self.order(tensor)
        if (is_last or not tensor.is_contiguous()) and order != sorted(order):
            return ops.permute(self.tensor(tensor.permute(order), type_), dims=tuple(np.argsort(order).tolist()))
        if (key := self.key(tensor)) not in self.arrays:
            self.arrays[key] = np.array(to_array(tensor), order="C")
        return ops.constant(value=self.arrays[key], dtype=type_.dtype, device=type_.device)

    def emit(self, value: Any, type_: Type) -> Any:
        if value is None:
            return ops.undefined(type=type_)
        if isinstance(type_, ListType):
            return ops.list_new(*(self.emit(item, type_.item) for item in value), item=type_.item)
        return self.tensor(value, type_) if isinstance(type_, TensorType) else ops.const(value=value)


def copy_state(values: Sequence[Any], types: Sequence[Type]) -> list[Any]:
    """Copies with the strides of the originals, that share memory where those do."""
    users = collections.Counter(_storage(tensor) for tensor in {id(t): t for t in leaves(list(values))}.values())
    copies: dict[int, Any] = {}
    storages: dict[Any, Any] = {}

    def copy(tensor: Any, type_: TensorType) -> Any:
        if id(tensor) not in copies:
            key = _storage(tensor)
            if users[key] == 1:
                copies[id(tensor)] = tensor.detach().clone()
            elif tensor.is_neg():
                raise CaptureError("the state has a negative view that shares memory with other state\nhint: clone it")
            else:
                if key not in storages:
                    storages[key] = tensor.untyped_storage().clone()
                view = storages[key], tensor.storage_offset(), tensor.shape, tensor.stride()
                made = tensor.detach().new_empty(0).set_(*view)
                copies[id(tensor)] = made.conj() if tensor.is_conj() else made
        return copies[id(tensor)]

    return [map_typed(copy, value, type_) for value, type_ in zip(values, types, strict=True)]


def snapshot(
    module: Module, signature: Signature, outside: Sequence[Any], changing: Collection[int]
) -> tuple[Module, Signature, list[Any]]:
    """The module with only the `changing` outside inputs left, its signature, and the first values of those inputs."""
    count, old = signature.arguments, module.main
    given = dict(enumerate(outside, count))
    # A write reaches every tensor that shares its storage.
    written = {_storage(tensor) for place in changing if place in given for tensor in leaves(given[place])}
    state = [p for p in given if p in changing or any(_storage(tensor) in written for tensor in leaves(given[p]))]
    constants, kept = _Constants(), [*range(count), *state]
    frozen = freeze_inputs(module, kept, lambda place: constants.emit(given[place], old.params[place].type))
    carries = tuple(Carry(kept.index(carry.input), carry.result) for carry in signature.carries)
    values = copy_state([given[place] for place in state], [old.params[place].type for place in state])
    return frozen, replace(signature, carries=carries), values
