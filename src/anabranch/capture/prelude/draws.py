"""The functions of `np.random` that are written with its other draws."""

from __future__ import annotations

from typing import Any

import numpy as np

from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import replaces

_GLOBAL: Any = np.random.rand.__self__  # type: ignore[attr-defined]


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
