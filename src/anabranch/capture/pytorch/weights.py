"""The tensors that a function under `ab.eager` trains without being given them, such as the weights of a layer."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from anabranch.ir.ops.effects import Loans


@dataclass(frozen=True, eq=False)
class PythonCall:
    """The function of an opaque node, with what `autodiff.opaque` looks for."""

    run: Callable[..., list[Any]]
    closed_over: dict[int, torch.Tensor]  # It uses these very tensors, in place of the operands at their places.
    loans: Loans | None = None

    def __call__(self, *operands: Any) -> list[Any]:
        return self.run(*operands, loans=self.loans)

    def with_graph(self, *operands: Any) -> list[Any]:
        return self.run(*operands, loans=self.loans, is_differentiated=True)


def hidden_leaves(
    results: Iterable[torch.Tensor], arguments: Iterable[torch.Tensor]
) -> list[weakref.ref[torch.Tensor]]:
    """The leaves that the results were computed from, other than by way of the arguments."""
    edge = torch.autograd.graph.get_gradient_edge
    with torch.enable_grad():
        waiting: list[Any] = [edge(y).node for y in results if y.requires_grad]
        seen = {edge(x).node for x in arguments if x.requires_grad} if waiting else set()
    found = []
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            found += [weakref.ref(node.variable)] if hasattr(node, "variable") else []
    return found
