"""Gives the results of a call that ran `backward()` the standing on PyTorch's tape that eager's have."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from anabranch.backends.host import Commit
from anabranch.capture.training.records import Ending
from anabranch.execution import Executable
from anabranch.ir.interface import patterns
from anabranch.ir.interface.nested import mapped
from anabranch.torchlib import private

_MESSAGE = "Trying to backward through the graph a second time: the compiled call has run `backward()` on this tensor"


def _spent(flag: bool, x: torch.Tensor) -> torch.Tensor:
    return private.with_failing_backward(x.detach().requires_grad_(), _MESSAGE) if flag else x


def run(executable: Executable, ending: Ending, inputs: Sequence[Any], commit: Commit | None) -> list[Any]:
    was_enabled = torch.is_grad_enabled()
    try:
        private.SET_GRAD_ENABLED(not ending.is_off_tape)
        results = list(executable(inputs, commit))
        private.SET_GRAD_ENABLED(True)
        return _restore(ending, results)
    finally:
        private.SET_GRAD_ENABLED(was_enabled)


def _restore(ending: Ending, results: list[Any]) -> list[Any]:
    for places, flag in ending.spent:
        made = mapped(functools.partial(_spent, flag is None or results[flag]), results[places[0]])
        for place in places:
            results[place] = made
    for places, attributes, is_parameter in ending.leaves:
        if (leaf := results[places[0]]) is None:
            continue
        leaf = leaf.detach() if ending.is_off_tape else leaf
        if leaf.is_leaf:
            leaf.requires_grad, leaf.grad = patterns.build(attributes, results)
        if is_parameter:
            leaf.__class__ = torch.nn.Parameter  # Other results may already lead back to this very tensor.
        for place in places:
            results[place] = leaf
    return results
