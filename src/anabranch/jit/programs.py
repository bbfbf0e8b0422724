"""`ab.capture`."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from anabranch.capture import capture_call
from anabranch.jit.arguments import normalise
from anabranch.jit.compiled import original
from anabranch.jit.progress import progress
from anabranch.program import Program


def _example(value: Any) -> Any:
    """A program takes arrays for tensors, so they serve as examples too."""
    return torch.tensor(value) if isinstance(value, np.ndarray) else value


def make_program(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Program:
    target = original(target)
    args, kwargs = tuple(map(_example, args)), {name: _example(value) for name, value in kwargs.items()}
    with progress("capturing", target):
        captured = capture_call(target, *normalise(target, args, kwargs))
        omitted = [x.name for x in captured.signature.parameters[len(args) :] if x.name not in kwargs]
        return Program(
            captured.module, captured.signature, captured.outside, axis_names=captured.axis_names, omitted=omitted
        )
