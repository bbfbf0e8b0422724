"""`ab.capture`."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
import torch

from anabranch.capture import capture_call
from anabranch.capture.driver import Captured
from anabranch.errors import CaptureError
from anabranch.ir import ops
from anabranch.ir.interface.patterns import Object
from anabranch.jit.arguments import normalise
from anabranch.jit.compiled import original
from anabranch.jit.progress import progress
from anabranch.program import Program


def _as_tensor(value: Any) -> Any:
    return torch.tensor(value) if isinstance(value, np.ndarray) else value


def _misuses(captured: Captured) -> int:
    """The places where the program raises an error that may mean that it was given an array for a tensor."""
    errors = (node.attrs["error"] for node in captured.module.walk() if node.op is ops.check)
    return sum(isinstance(error, Object) and error.cls.name in ("TypeError", "AttributeError") for error in errors)


def _capture(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Captured:
    """A program takes arrays for tensors, so they also serve as examples for code that accepts only tensors."""
    has_arrays = any(isinstance(value, np.ndarray) for value in (*args, *kwargs.values()))
    try:
        captured = capture_call(target, *normalise(target, args, kwargs))
    except CaptureError as error:
        if has_arrays:
            error.add_note("An example is a NumPy array. If the code is meant for a tensor there, give it one.")
        raise
    if not (has_arrays and _misuses(captured)):
        return captured
    args, kwargs = tuple(map(_as_tensor, args)), {name: _as_tensor(value) for name, value in kwargs.items()}
    with contextlib.suppress(CaptureError):
        return min(captured, capture_call(target, *normalise(target, args, kwargs)), key=_misuses)
    return captured


def make_program(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program:
    target = original(target)
    with progress("capturing", target):
        captured = _capture(target, args, kwargs)
        omitted = [x.name for x in captured.signature.parameters[len(args) :] if x.name not in kwargs]
        return Program(
            captured.module, captured.signature, captured.outside, axis_names=captured.axis_names, omitted=omitted
        )
