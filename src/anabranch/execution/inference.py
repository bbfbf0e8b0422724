"""Makes inference tensors of results, and the other way round. A graph knows nothing of `torch.inference_mode`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from anabranch.ir.constants import optional_torch
from anabranch.ir.interface.nested import leaves, mapped


def alias(x: Any, inference: bool) -> Any:
    """A tensor of the wanted kind over the same memory."""
    if x.is_inference() == inference or x.requires_grad or x.is_conj() or x.is_neg():
        return x
    with optional_torch().inference_mode(inference):
        return x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def run_marking(
    execute: Callable[..., Any], kinds: Sequence[tuple[int, bool]], inputs: Sequence[Any], commit: Any
) -> dict[int, Any]:
    """The results by position, of which those in `kinds` have that kind. A view of an input keeps the input's."""
    found = execute(inputs, commit)
    results = dict(found) if isinstance(found, dict) else dict(enumerate(found))
    tensors = (x for x in leaves(list(inputs)) if isinstance(x, optional_torch().Tensor))
    given, made = {x.untyped_storage().data_ptr() for x in tensors} - {0}, dict[int, Any]()

    def mark(kind: bool, x: Any) -> Any:
        if id(x) not in made:
            made[id(x)] = x if x.untyped_storage().data_ptr() in given else alias(x, kind)
        return made[id(x)]

    return results | {at: mapped(functools.partial(mark, kind), results[at]) for at, kind in kinds if at in results}
