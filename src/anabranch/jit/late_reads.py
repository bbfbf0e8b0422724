"""Refuses a backward pass whose `Function.backward` would read, in eager, something else than the call has seen."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anabranch.backends.torch.autograd import checks_before_backward
from anabranch.capture.interpreter.signals import explain
from anabranch.capture.training.late_reads import cause, name_of
from anabranch.capture.training.records import LateRead
from anabranch.errors import CaptureError
from anabranch.ir.interface import matching
from anabranch.ir.interface.slots import read_slot
from anabranch.torchlib import private


def _is_same(now: Any, then: Any) -> bool:
    if now is then or type(now) is not type(then):
        return now is then
    if isinstance(now, torch.Tensor):
        return now.shape == then.shape and now.dtype == then.dtype and bool(now.isclose(then, 0, 0, True).all())
    if isinstance(now, (tuple, list)):
        return len(now) == len(then) and all(map(_is_same, now, then))
    return isinstance(now, (int, float, str)) and matching.same(now, then)


def _version(value: Any) -> int | None:
    return private.version(value) if isinstance(value, torch.Tensor) else None


def _verify(read: LateRead, owner: Any, then: Any, version: int | None) -> None:
    if _version(then) != version or not _is_same(read_slot(owner, read.key), then):
        remedy = "change it before the compiled call or after the backward pass, or keep a copy in `ctx`"
        raise CaptureError(explain(cause(name_of(read.key)), remedy, read.location))


def watching(reads: Sequence[LateRead], call: Callable[..., Any], inputs: Any, objects: Any, *rest: Any) -> Any:
    """Make the call, and note what the slots hold once it has written its state."""
    with checks_before_backward() as checks:
        result = call(inputs, objects, *rest)
    for read in reads:
        value = read_slot(objects[read.owner], read.key)
        checks.append(functools.partial(_verify, read, objects[read.owner], value, _version(value)))
    return result
