"""`ab.capture`."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from anabranch.capture import capture_call
from anabranch.capture.driver import Captured
from anabranch.jit.arguments import normalise
from anabranch.jit.compiled import original
from anabranch.jit.progress import progress
from anabranch.program import Program


def _as_tensor(value: Any) -> Any:
    return torch.tensor(value) if isinstance(value, np.ndarray) else value


def _capture(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Captured:
    """A program takes arrays for tensors, so they also serve as examples for code that accepts only tensors."""
    captured = capture_call(target, *normalise(target, args, kwargs))
    if captured.returns or not any(isinstance(value, np.ndarray) for value in (*args, *kwargs.values())):
        return captured
    args, kwargs = tuple(map(_as_tensor, args)), {name: _as_tensor(value) for name, value in kwargs.items()}
    for_tensors = capture_call(target, *normalise(target, args, kwargs))
    return for_tensors if for_tensors.returns else captured


def make_program(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program:
    target = original(target)
    with progress("capturing", target):
        captured = _capture(target, args, kwargs)
        omitted = [x.name for x in captured.signature.parameters[len(args) :] if x.name not in kwargs]
        return Program(
            captured.module, captured.signature, captured.outside, axis_names=captured.axis_names, omitted=omitted
        )
