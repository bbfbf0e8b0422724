"""Runs a graph where `torch.inference_mode` is in play, which the graph itself knows nothing of."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch

from anabranch.capture.pytorch.inference import Results
from anabranch.execution import Executable
from anabranch.execution.inference import alias
from anabranch.ir.interface.nested import leaves, mapped
from anabranch.torchlib import private


def run(executable: Executable, results: Results, inputs: Sequence[Any], commit: Any = None) -> Sequence[Any]:
    """The executable's results, as inference tensors where eager's are."""
    outer, given = torch.is_inference_mode_enabled(), list(inputs)
    known: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # For each tensor of the run, what the caller sees.
    aliases: dict[int, torch.Tensor] = {}

    def writable(x: torch.Tensor) -> torch.Tensor:
        if id(x) not in aliases:
            made = aliases[id(x)] = alias(x, False)
            known[id(made)] = made, x
        return aliases[id(x)]

    def outward(kind: bool | None, places: list[int], x: torch.Tensor) -> torch.Tensor:
        wanted = outer if kind is None else kind
        if id(x) not in known:
            # A view is of its base's kind.
            bases = (base for place in places for base in leaves(inputs[place]) if private.share_storage(base, x))
            base = next(bases, None) if x.is_inference() != wanted else None
            known[id(x)] = x, alias(x, wanted if base is None else base.is_inference())
        return known[id(x)][1]

    for place in executable.lowered.written if results.leaves_mode or not outer else ():
        given[place] = mapped(writable, given[place])
    with torch.inference_mode(False) if outer and results.leaves_mode else contextlib.nullcontext():
        values = executable(given, commit)
    known.update((id(x), (x, x)) for place in set().union(*results.bases) for x in leaves(inputs[place]))
    described = zip(values, results.kinds, results.bases, strict=True)
    return [mapped(functools.partial(outward, kind, places), value) for value, kind, places in described]
