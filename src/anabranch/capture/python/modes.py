"""The modes that Python runs in when a graph or its guards call it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from anabranch.capture import intrinsics
from anabranch.capture.interpreter.values import MISSING
from anabranch.torchlib import private

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


class Modes(NamedTuple):
    """What the program has switched at the place of a call. The graph has it built in, but Python must see it."""

    autocast: tuple[tuple[str, torch.dtype], ...]
    inference: bool | None
    requires_grad: dict[int, bool]  # By the position of the input.
    attention: dict[str, bool]  # Whether each kernel is allowed, by its name.

    @classmethod
    def now(cls, m: Machine, with_weights: bool = True) -> Modes:
        autocast, inference = (m.concrete(m.heap.read(m.ambient, name)) for name in ("autocast", "inference"))
        switched = (
            pair for pair in enumerate(m.outside.inputs) if with_weights and pair[1].value in m.training.switches
        )
        kernels = {name: m.concrete(m.heap.read(m.ambient, f"{name} attention")) for name in private.ATTENTION_SWITCHES}
        attention = {name: flag for name, flag in kernels.items() if flag is not MISSING}
        return cls(autocast, inference, {place: not m.is_frozen(given.value) for place, given in switched}, attention)

    @contextlib.contextmanager
    def entered(self, inputs: Sequence[Any] = ()) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.inference is not None:
                stack.enter_context(torch.inference_mode(self.inference))
            for device in dict(self.autocast + intrinsics.get_autocast()):
                dtype = dict(self.autocast).get(device)
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            for name, flag in self.attention.items():
                is_allowed, allow = private.ATTENTION_SWITCHES[name]
                stack.callback(allow, is_allowed())
                allow(flag)
            for place, flag in self.requires_grad.items():
                if inputs and (x := inputs[place]).is_leaf:
                    stack.callback(x.requires_grad_, x.requires_grad)
                    x.requires_grad_(flag)
            yield
