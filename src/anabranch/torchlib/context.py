"""The ambient state of PyTorch that a call depends on, and the ways in which a definition gives up."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass

import torch

from anabranch.ir import CertainFailure


@dataclass(frozen=True)
class Mode:
    grad: bool = True  # False under `no_grad`: operands are detached, and writes are untracked.
    default_dtype: torch.dtype = torch.float32
    default_device: str = "cpu"
    autocast: tuple[tuple[str, torch.dtype], ...] = ()  # The device types on which it is on.
    takes_gradients: bool = True  # False where it is certain that no gradient will pass through the call.
    fuses_attention: bool = True  # False where `sdpa_kernel` rules out the fused kernel.


class Unsupported(Exception):
    """No graph can do what this call does in eager PyTorch."""


class Decline(Exception):
    """The definition does not cover this variant of its operator, so the call becomes an opaque node."""


class MixedTypes(CertainFailure):
    """Most kernels reject operands of several dtypes. If this one does not, the call becomes an opaque node."""


MODE: ContextVar[Mode] = ContextVar("mode", default=Mode())  # noqa: B039  (it is frozen)


def only(condition: object) -> None:
    """Decline unless this holds. A call that eager rejects may be declined too: the fallback finds its error."""
    if not condition:
        raise Decline
