"""Opaque calls that see eager's strides. Those decide the strides of their results, and where their draws land."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any


def _packed(shape: Sequence[int], strides: Sequence[int], gaps: bool) -> list[int]:
    """The smallest strides with this order, and perhaps these gaps. An axis that repeats keeps its row-major place."""
    real = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    moved = iter(sorted(real, key=lambda axis: -strides[axis]))
    found, span, spanned = [0] * len(shape), 1, 1
    for axis in reversed([next(moved) if axis in real else axis for axis in range(len(shape))]):
        if axis in real:
            span, spanned = span + (gaps and strides[axis] != spanned), strides[axis] * shape[axis]
        found[axis], span = span, span * max(shape[axis], 1)
    return found


def _with_strides(x: Any, strides: Sequence[int], gaps: bool) -> Any:
    if x is None or x.stride() == tuple(strides) or not x.numel():
        return x
    wanted = _packed(x.shape, strides, gaps)
    if all(size == 1 or a == b for size, a, b in zip(x.shape, x.stride(), wanted, strict=True)):
        return x
    return x.new_empty_strided(x.shape, wanted).copy_(x)


@dataclass(frozen=True, eq=False)
class Restrided:
    """The function of an opaque node, with strides for some operands after those, and of some results after them."""

    function: Callable[..., Any]
    operands: dict[int, int]  # Their places and ranks.
    results: dict[int, int]
    gaps: bool  # Whether the gaps of an operand matter, as they do to a draw.

    def __call__(self, *given: Any) -> list[Any]:
        return self._run(self.function, given)

    def with_graph(self, *given: Any) -> list[Any]:
        return self._run(getattr(self.function, "with_graph", self.function), given)

    @property
    def closed_over(self) -> dict[int, Any]:
        return getattr(self.function, "closed_over", {})

    def _run(self, function: Callable[..., Any], given: Sequence[Any]) -> list[Any]:
        count = len(given) - sum(self.operands.values())
        operands, strides = list(given[:count]), iter(given[count:])
        for place, rank in self.operands.items():
            operands[place] = _with_strides(operands[place], list(islice(strides, rank)), self.gaps)
        results = list(function(*operands))
        for place, rank in self.results.items():
            x = results[place]
            results += [0] * rank if x is None else _packed(x.shape, x.stride(), False)
        return results
