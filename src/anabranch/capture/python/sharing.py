"""Refuses a write by the graph to its copy of a tensor that Python has another name for."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np
import torch

from anabranch.capture.python.marked import Marked
from anabranch.capture.python.results import Result
from anabranch.errors import CaptureError
from anabranch.ir.explaining import explain
from anabranch.ir.ops.effects import Loans
from anabranch.torchlib.arguments import values_in


def storages_of(values: list[tuple[int, Any]], real: Container[int], result: Result, shared: Any) -> list[Storage]:
    """For the operands and the results, given with their places."""
    pairs = zip(values_in(shared, np.ndarray), values_in(result.value, np.ndarray), strict=True)
    arrays = [*((x, x) for x in values_in(result.leaves, np.ndarray)), *pairs]
    owners = {stand_in.ctypes.data: _owner_of(array) for stand_in, array in arrays}
    tensors = [(place, x) for place, value in values for x in values_in(value, torch.Tensor) if x.numel()]
    return [Storage.of(place, x, place in real, owners) for place, x in tensors]


class Storage(NamedTuple):
    """The memory of an operand or a result, as Python saw it."""

    place: int
    address: int
    reference: weakref.ref[Any]
    is_real: bool  # It is the caller's, so later writes show in it.

    @classmethod
    def of(cls, place: int, x: torch.Tensor, is_real: bool, owners: dict[int, Any]) -> Storage:
        """`owners` has what holds the memory of each NumPy array among the results, by the address of its tensor."""
        owner = owners.get(x.data_ptr(), x)
        if isinstance(owner, np.ndarray):
            return cls(place, owner.ctypes.data, weakref.ref(owner), is_real)
        return cls(place, owner.untyped_storage().data_ptr(), weakref.ref(owner.untyped_storage()), is_real)


def _owner_of(array: np.ndarray) -> Any:
    if isinstance(array.base, np.ndarray):
        return _owner_of(array.base)
    return array.base if isinstance(array.base, torch.Tensor) else array


def require_unshared(marked: Marked, loans: Loans, storages: list[Storage], has_history: bool) -> None:
    """A tensor that the graph goes on to write has no other name. A result's history may keep any of them alive."""
    for place, address, reference, is_real in (each for each in storages if each.place in loans.written):
        may_be_kept = not (has_history or is_real)
        if may_be_kept and reference() is not None:
            gc.collect()
        others = (x for x in storages if x.place != place and not (is_real and x.is_real))
        has_twin = any(x.address == address and x.place in loans.needed for x in others)
        if has_twin or (may_be_kept and reference() is not None):
            how = "returned under a second name" if has_twin else "keeps"
            cause = f"this writes to a tensor that `{marked.name}` {how}"
            raise CaptureError(explain(cause, "clone it, there or before the write", loans.written[place]))
