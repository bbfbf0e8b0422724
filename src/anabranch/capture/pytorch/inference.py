"""`torch.inference_mode`: whether it is on, and which tensors were made under it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch

from anabranch.capture import intrinsics
from anabranch.capture.builtins.registry import DECLINED, builtin
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.pytorch import ambient, identity
from anabranch.ir import Value, ops

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


class Results(NamedTuple):
    kinds: tuple[bool | None, ...]  # Whether each result is made under inference mode. None: as the call is.
    bases: tuple[list[int], ...]  # The inputs that each result may be a view of.
    is_set: bool  # Whether the program itself enters or leaves the mode.
    leaves_mode: bool


def _mode_of_the_call(m: Machine) -> bool:
    return ambient.setting(m, torch.is_inference_mode_enabled)


@builtin(intrinsics.swap_inference)
def _swap(m: Machine, mode: bool | None) -> bool | None:
    before, mode = m.heap.read(m.ambient, "inference"), m.concrete(mode)
    m.heap.write(m.ambient, "inference", None if mode is None else m.decide(mode))
    return before


@builtin(torch.is_inference_mode_enabled)
def _is_enabled(m: Machine) -> bool:
    mode = m.heap.read(m.ambient, "inference")
    return _mode_of_the_call(m) if mode is None else mode


@builtin(torch.Tensor.is_inference)
def _is_inference(m: Machine, x: Value) -> object:
    while x.node is not None and x.node.op.view:
        x = x.node.operands[0]
    if (given := m.outside.by_value.get(x)) and isinstance(given.example, torch.Tensor):
        source = given.source.step(given.source.path.apply(torch.Tensor.is_inference), ".is_inference()")
        return m.outside.adopt(given.example.is_inference(), source)
    if x.node is not None and not identity.passes_on(x.node):
        return m.inference[x.node] if x.node in m.inference else _mode_of_the_call(m)
    if m.inference:
        raise Refusal("whether this tensor was made under inference mode is known only at run time")
    return DECLINED


def results(m: Machine) -> Results:
    main, flows = m.module.main, identity.Flows(m.module, through_views=True)
    places = {param: place for place, param in enumerate(main.params)}
    kinds, bases = [], []
    for result in main.results:
        origins = flows.origins(result)
        nodes = [x.node for x in origins if x.node and not (identity.passes_on(x.node) or x.node.op.view)]
        modes = {m.inference.get(node) for node in nodes if node.op is not ops.undefined}
        kinds.append(modes.pop() if len(modes) == 1 else None)
        bases.append([places[x] for x in origins if x in places])
    return Results(tuple(kinds), tuple(bases), bool(m.inference), not all(m.inference.values()))
