"""Finds the straight-line code that is worth handing to `torch.compile`."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch

from anabranch import faults
from anabranch.ir import Node, Region, ops

MIN_KERNELS = 2
_FREE = {ops.const, ops.constant, ops.size, ops.full, ops.reshape, ops.permute, ops.unsqueeze, ops.expand}
_KERNELS = {ops.reduce, ops.matmul, ops.linear, ops.softmax, ops.logsumexp, ops.layer_norm, ops.concat, ops.conv}


def _is_kernel(node: Node) -> bool:
    """Its checks are on sizes alone. Compiled code would skip, or abort on, a check of elements."""
    if node.op in (ops.floordiv, ops.mod, ops.fmod) and node.result.dtype.is_integer:
        return False
    return node.op.elementwise or node.op in _KERNELS


def straight_runs(region: Region) -> dict[Node, list[Node]]:
    """Runs of neighbouring nodes, each under its first node."""
    groups = itertools.groupby(region.nodes, lambda node: node.op in _FREE or _is_kernel(node))
    runs = [list(nodes) for fits, nodes in groups if fits]
    return {run[0]: run for run in runs if sum(map(_is_kernel, run)) >= MIN_KERNELS}


def compile_region(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled: Callable[..., Any] | None = torch.compile(function, dynamic=True)

    def run(*arguments: Any) -> Any:
        nonlocal compiled
        if (attempt := compiled) is None:
            return function(*arguments)
        try:
            return attempt(*arguments)
        except Exception as error:
            failure = error
        # The region is pure. If the fault is the program's, this raises what eager raises.
        results = function(*arguments)
        compiled = None
        faults.report("torch.compile failed, so part of a program runs without it", failure)
        return results

    return run
