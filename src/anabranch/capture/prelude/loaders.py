"""A `DataLoader` with PyTorch's own samplers, as one loop over the starts of the batches.

PyTorch's code captures too, and other samplers go that way. But its nested generators take many passes to settle.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import replaces
from anabranch.capture.prelude.optimisers import as_written
from anabranch.torchlib import private

# With their first index, these have read and drawn all that they will.
_DRAWS_FIRST = (data.SequentialSampler, data.WeightedRandomSampler)


def _has_plain_order(loader: Any) -> bool:
    if type(loader.batch_sampler) is not data.BatchSampler or isinstance(loader.dataset, data.IterableDataset):
        return False
    sampler = loader.batch_sampler.sampler
    return type(sampler) in _DRAWS_FIRST or (type(sampler) is data.RandomSampler and sampler.generator is None)


def _batches(dataset: Any, batching: Any, collate: Any) -> Iterator[Any]:
    order, size = list(batching.sampler), batching.batch_size
    for start in range(0, len(order) - size + 1 if batching.drop_last else len(order), size):
        indices = order[start : start + size]
        fetch = getattr(dataset, "__getitems__", None)
        yield collate(fetch(indices) if fetch else [dataset[index] for index in indices])


class _Epoch:
    def __init__(self, loader: Any) -> None:
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)  # The seed for workers.
        self.batching = loader.batch_sampler
        self.batches = _batches(loader.dataset, self.batching, loader.collate_fn)

    def __iter__(self) -> _Epoch:
        return self

    def __next__(self) -> Any:
        return next(self.batches)

    def __len__(self) -> int:
        return len(self.batching)


@replaces(data.DataLoader.__iter__)
def _iterate(loader: Any) -> Any:
    if loader.num_workers:
        intrinsics.refuse("a `DataLoader` has worker processes, which a graph cannot start: set `num_workers=0`")
    pins = loader.pin_memory and torch.accelerator.is_available()
    if type(loader) is data.DataLoader and _has_plain_order(loader) and not (pins or loader.timeout):
        return _Epoch(loader)
    return as_written(data.DataLoader.__iter__, loader)


@replaces(private.COLLATE_SCALARS)
def _collate_scalars(batch: Any, *, collate_fn_map: Any = None) -> torch.Tensor:
    """A batch is never empty, so its dtype is that of its items."""
    return torch.cat([torch.as_tensor(item).reshape(1) for item in batch])
