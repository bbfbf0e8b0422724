"""How a compiled value differs from the eager one, in words."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

# Relative and absolute. Fused and reordered arithmetic rounds differently, and loops add that up.
_TOLERANCES = {torch.float64: 1e-8, torch.complex128: 1e-8, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_DEFAULT_TOLERANCE = 1e-4


def _kind(value: Any) -> str:
    """Of a value as `snapshot.frozen` gives it."""
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return value[0].__name__ if type(value) is tuple else "None" if value is None else type(value).__name__


@dataclass(frozen=True)
class Tolerance:
    rtol: float | None = None
    atol: float | None = None

    def _bounds(self, dtype: torch.dtype) -> tuple[float, float]:
        usual = _TOLERANCES.get(dtype, _DEFAULT_TOLERANCE)
        return usual if self.rtol is None else self.rtol, usual if self.atol is None else self.atol

    def close(self, got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
        if want.is_floating_point() or want.is_complex():
            return torch.isclose(got, want, *self._bounds(want.dtype), equal_nan=True)
        return got == want

    def same(self, got: torch.Tensor, want: torch.Tensor) -> bool:
        alike = (got.dtype, got.shape, got.device) == (want.dtype, want.shape, want.device)
        return alike and bool(self.close(got, want).all())

    def differences(self, got: Any, want: Any, path: str) -> Iterator[str]:
        if _kind(got) != _kind(want):
            yield f"{path} is {_kind(got)}, and in eager {_kind(want)}"
        elif isinstance(want, torch.Tensor):
            if got.device != want.device:
                yield f"{path} is on {got.device}, and in eager on {want.device}"
            elif len(wrong := (~self.close(got, want)).nonzero()):
                first = tuple(wrong[0].tolist())
                where = f" in {len(wrong)} of {want.numel()} elements: at {list(first)} it" if first else ": it"
                yield f"{path} differs{where} is {got[first].item():.8g}, and in eager {want[first].item():.8g}"
        elif type(want) is tuple:
            if list(got[1]) != list(want[1]):
                show = len if issubclass(want[0], (list, tuple)) else list
                yield f"{path} has {show(got[1])} as entries, and in eager {show(want[1])}"
            else:
                for key in want[1]:
                    yield from self.differences(got[1][key], want[1][key], f"{path}[{key!r}]")
        elif isinstance(want, float):
            rtol, atol = self._bounds(torch.float32)  # It most often comes from `.item()` of a float32.
            if not (math.isclose(got, want, rel_tol=rtol, abs_tol=atol) or (math.isnan(got) and math.isnan(want))):
                yield f"{path} is {got!r}, and in eager {want!r}"
        elif isinstance(want, (int, str, bytes, complex, torch.dtype, torch.device)) and got != want:
            yield f"{path} is {got!r}, and in eager {want!r}"
