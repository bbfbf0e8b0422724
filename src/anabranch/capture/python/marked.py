"""`ab.eager`: functions that the graph calls as Python, in program order."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch

from anabranch.capture.builtins.registry import inspects
from anabranch.capture.python.histories import is_dead_end
from anabranch.capture.python.results import Forms, Result
from anabranch.capture.pytorch.weights import hidden_leaves
from anabranch.torchlib import private
from anabranch.torchlib.arguments import values_in
from anabranch.torchlib.fallback import changed_elements


class ResultUnknown(BaseException):
    """The graph needs the type of a result, and the function has never been called."""


def is_plain(x: torch.Tensor) -> bool:
    is_dense = x.layout is torch.strided and not (x.is_nested or x.is_quantized or x.is_meta or x.is_neg())
    return is_dense and type(x) in (torch.Tensor, torch.nn.Parameter) and not private.active_tool()


def differs(old: torch.Tensor, new: torch.Tensor) -> bool:
    return old.shape != new.shape or bool(changed_elements(old, new).any())


class Marked:
    """A function, and what its calls have shown of it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, getattr(function, "__qualname__", type(function).__name__)
        self.results, self.exact_results = Forms(is_exact=False), Forms(is_exact=True)
        self.writes = False  # To a tensor among its arguments.
        self.weights: dict[int, weakref.ref[torch.Tensor]] = {}  # Other leaves that its results depend on, by id.
        self.has_recorded = False  # Whether it has run with gradients, as it must to show those.
        self.revision = 0

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.observed_call(args, kwargs).value

    def observed_call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Result:
        given = list(values_in((args, kwargs), torch.Tensor))
        arrays = [(x, x.tobytes()) for x in values_in((args, kwargs), np.ndarray) if not self.writes]
        versions = list(map(private.version, given))
        # A write through `.data` or NumPy leaves the version alone.
        before = [(x, x.detach().clone()) for x in given if not self.writes and is_plain(x)]
        result = Result([self.function(*args, **kwargs)])
        self.note(result)
        if (
            versions != list(map(private.version, given))
            or any(differs(old, x) for x, old in before)
            or any(x.tobytes() != old for x, old in arrays)
        ):
            self.note_write()
        self.has_recorded |= torch.is_grad_enabled()
        leaves = hidden_leaves(values_in(result.leaves, torch.Tensor), given)
        result.has_dead_end = any(is_dead_end(each()) for each in leaves)
        if leaves:
            known = (each for each in (*self.weights.values(), *leaves) if not is_dead_end(each()))
            self.weights = {id(x): weakref.ref(x) for each in known if (x := each()) is not None}
        return result

    def note_write(self) -> None:
        self.revision += not self.writes
        self.writes = True

    def note(self, result: Result) -> None:
        self.results.add(result)
        self.exact_results.add(result)

    def living_weights(self) -> list[torch.Tensor]:
        """A leaf that a call made for itself goes with that call's result."""
        return [x for each in list(self.weights.values()) if (x := each()) is not None]


marked_for = functools.lru_cache(256)(Marked)  # Marking a function again keeps what is known of it.


def eager(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark `function` to be called as Python when the graph runs, in program order."""
    marked = marked_for(function) if isinstance(function, Hashable) else Marked(function)

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return marked.call(*args, **kwargs)

    return wrapper


inspects(eager)
