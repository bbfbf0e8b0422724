"""Loops and calls burn fuel, in rough proportion to their work, and look for an interruption when it runs out."""

from __future__ import annotations

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Block
from anabranch.backends.native.render.common import braced

_LEAST_FUEL = 1 << 16  # For an iteration of unknown cost: it looks up often enough even if each takes milliseconds.
_FUEL_AT_ONCE = 1 << 22  # A loop that cannot burn more pays before it begins.


def fuel(body: Block) -> int:
    inside = list(loops.walk(body))
    if not any(each.is_timed or each.cost > 1 or any(not x.on_stack for x in each.allocates) for each in inside):
        return 16 * len(inside) + 1
    return int(min(max(_LEAST_FUEL, sum(each.cost for each in inside)), 2**30))


def polling_loop(loop: loops.While, condition: str, lines: list[str]) -> list[str]:
    """One that does little in an iteration pays for many at a time."""
    head, each, count = f"while ({condition})", fuel(loop.body), loop.most_iterations
    if each < _LEAST_FUEL and count is not None and each * count < _FUEL_AT_ONCE:
        return [f"if (AB_STOPPED({each * count})) goto fail;", *braced(head, lines)]
    if each < _LEAST_FUEL and not any(isinstance(inner, loops.While) for inner in loops.walk(loop.body)):
        pay = f"if (AB_RARE(!++count) && AB_STOPPED({256 * each})) goto fail;"
        return braced(f"for (u8 count = 0; {condition};)", [pay, *lines])
    return braced(head, [f"if (AB_STOPPED({each})) goto fail;", *lines])
