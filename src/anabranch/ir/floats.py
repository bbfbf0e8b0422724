"""Exact arithmetic on 64-bit floats, written with operators alone so that it serves numbers and graph values."""

from __future__ import annotations

from typing import Any


def halves(x: Any) -> tuple[Any, Any]:
    """Two floats that sum to `x`, short enough for their products to be exact."""
    spread = x * 134217729.0
    high = spread - (spread - x)
    return high, x - high
