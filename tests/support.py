"""Compares a compiled target with eager PyTorch, call by call, as the corpus does."""

import copy

import pytest
import torch
from observe import observe, require_same

import anabranch as ab

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")


def vectors():
    rows = [[0.5, 2.5, -1.25], [-3.5, -0.25], [0.25], [7.5, 1.5, -2.25, 5.75, 0.75], [-0.75, 4.0]]
    return [(torch.tensor(row),) for row in rows]


def agree(target, calls=vectors, backend="torch", captures=1):
    """Same results, exceptions, output, arguments and state on every call. Gives the compiled target."""
    reference = copy.deepcopy(target)
    compiled = ab.jit(target, backend=backend)
    arguments = calls()
    for place, (ours, theirs) in enumerate(zip(arguments, copy.deepcopy(arguments), strict=True)):
        want, got = observe(reference, theirs, reference), observe(compiled, ours, target)
        if isinstance(got.error, ab.Error) or (got.error and not want.error):
            raise got.error
        assert type(got.error).__name__ == type(want.error).__name__, f"call {place}: {got.error!r}, not {want.error!r}"
        assert got.result_type is want.result_type
        for part in ("result", "printed", "arguments", "state"):
            require_same(getattr(got, part), getattr(want, part), 1e-4, f"call {place} {part}")
    assert captures is None or compiled.captures == captures, compiled.recaptures
    return compiled
