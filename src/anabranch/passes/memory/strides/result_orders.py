"""Has a module give results with their axes in the order in which eager lays them out, so that none is copied after.

    return sigmoid(permute(x, (1, 0)))      ->      return permute(sigmoid(permute(x, (1, 0))), (1, 0))

A back end makes row-major results, and the caller takes a view with the axes back in their places.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from anabranch.ir import Builder, Module, Region, ops

Orders = Mapping[int, tuple[int, ...]]  # By result: its axes, from the outermost.


def sort_axes(module: Module, orders: Orders) -> Module:
    if not orders:
        return module
    main = Region(module.main.params, list(module.main.nodes), list(module.main.results))
    with Builder(Module({**module.functions, "main": main})) as builder, builder.inside(main):
        for place, order in orders.items():
            main.results[place] = ops.permute(main.results[place], dims=order)
    return builder.module


def unsort_axes(results: list[Any], orders: Orders, permuted: Callable[[Any, Sequence[int]], Any]) -> None:
    for place, order in orders.items():
        results[place] = permuted(results[place], [order.index(axis) for axis in range(len(order))])
