"""A tensor's version counter, by which libraries notice a change in place. A graph counts no writes of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from anabranch.capture.interpreter import calls
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.pytorch import identity
from anabranch.ir import Value
from anabranch.torchlib import private, storage

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_READ = f"`{private.VERSION}` is read of a tensor that"


def read(m: Machine, x: Value) -> Any:
    """That of a tensor from outside is a number from outside. That of a new tensor is 0."""
    given, maker = m.outside.by_value.get(x), storage.root(x).node
    if given is None:
        is_known = maker is not None and not identity.passes_on(maker)
    else:
        is_known = isinstance(given.example, torch.Tensor) and x not in m.outside.optional and not m.plan.portable
    if not is_known:
        raise Refusal(f"{_READ} is state, an input of a `Program`, a view of an input, or picked at run time")
    if m.decide(calls.call(m, torch.Tensor.is_inference, (x,))):
        m.throw(RuntimeError, "Inference tensors do not track version counter.")
    m.versions_read[x] = m.location
    if given is None:
        return 0
    source = given.source.attribute(private.VERSION)._replace(argument=False)
    return m.outside.adopt(private.version(given.example), source)


def check(m: Machine) -> None:
    """Once the graph is whole."""
    if not m.versions_read:
        return
    written = identity.written_values(m.module)
    writes_outside = not written.isdisjoint(m.outside.by_value)  # Any two of those may share a counter.
    for x, location in m.versions_read.items():
        if writes_outside if x in m.outside.by_value else storage.root(x) in written:
            m.location = location
            raise Refusal(f"{_READ} the call may write")
