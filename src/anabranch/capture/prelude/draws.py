"""The functions of `random` and `np.random` that are written with their other draws."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import methods, replaces
from anabranch.capture.prelude.optimisers import as_written

_BELOW = methods("_randbelow_with_getrandbits", random.Random)
_GLOBAL: Any = np.random.rand.__self__  # type: ignore[attr-defined]


@replaces(*_BELOW)
def _below(generator: random.Random, limit: int) -> int:
    """The remainder changes nothing, but shows the range. One of a few numbers can then be an axis or a kernel size."""
    return as_written(_BELOW[0], generator, limit) % limit


@replaces(np.random.RandomState.shuffle, np.random.Generator.shuffle)
def _shuffle(generator: Any, x: Any) -> None:
    """`permutation` shuffles a range, and so draws the same numbers."""
    order = generator.permutation(len(x))
    if isinstance(x, np.ndarray):
        x[...] = x[order]
    elif isinstance(x, list):
        before = x.copy()
        for place in range(len(x)):
            x[place] = before[int(order[place])]
    else:
        intrinsics.refuse("NumPy shuffles something that is neither a list nor an array")


@replaces(np.random.seed)
def _seed(seed: Any = None) -> None:
    _GLOBAL.seed(seed)


@replaces(np.random.sample, np.random.ranf)
def _sample(size: Any = None) -> Any:
    return _GLOBAL.random_sample(size)
