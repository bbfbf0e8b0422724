"""`ab.capture`."""

from __future__ import annotations

from typing import Any

from anabranch.capture import capture_call
from anabranch.jit.arguments import normalise
from anabranch.jit.compiled import original
from anabranch.jit.progress import progress
from anabranch.program import Program


def capture(target: Any, /, *args: Any, **kwargs: Any) -> Program:
    """One self-contained graph of `target`, from example arguments or `Spec`s. Nothing is printed or changed."""
    target = original(target)
    with progress("capturing", target):
        captured = capture_call(target, *normalise(target, args, kwargs))
        return Program(captured.module, captured.signature, captured.outside, axis_names=captured.axis_names)
