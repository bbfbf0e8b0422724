"""Follows each block from slot to slot, so that a loop which keeps one block neither moves it nor asks who holds it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from anabranch.backends.native.liveness import born
from anabranch.backends.native.steps import Block, Buffer, Claim, Step


def _moves(step: Step) -> list[tuple[str, str]]:
    """Its hand-overs that leave nothing behind, as pairs of slots or variables: from, to."""
    whole = [(source, to) for source, to in step.handovers() if source[1] == "v" or int(source[2:]) in step.moved]
    return [(source.replace("t", "o"), to) for source, to in whole]


def grant_claims(function: Block) -> None:
    """A block that comes only from allocations and claims, and that no step shares or lends, has one owner."""
    steps, onward = list(function.walk()), defaultdict(list)
    doubtful: set[str] = set()
    for step in steps:
        moves, own = _moves(step), {buffer.slot for buffer in step.makes}
        doubtful.update(f"$o{token[2:]}" for token in step.tokens() if _exposes(step, token, own))
        if not isinstance(step, Claim):
            doubtful |= own - {to for _, to in moves}
            doubtful.update(to for source, to in step.handovers() if (source.replace("t", "o"), to) not in moves)
            for source, to in moves:
                onward[source].append(to)
    waiting = list(doubtful)
    while waiting:
        found = set(onward.pop(waiting.pop(), ())) - doubtful
        doubtful |= found
        waiting += found
    for step in steps:
        if isinstance(step, Claim) and any(source not in doubtful for source, _ in _moves(step)):
            step.lines[1:] = [step.granted]


def _exposes(step: Step, token: str, own: set[str]) -> bool:
    if token[1] == "t":
        return int(token[2:]) not in step.moved
    return token[1] == "o" and token not in own and step.name != "release"


def share_slots(function: Block, buffers: Sequence[Buffer]) -> None:
    """Give a buffer the slot of the one that it takes over, unless the two are ever needed at once."""
    rivals: dict[int, set[int]] = defaultdict(set)
    held: dict[str, int] = {}
    pairs = []
    for step in function.walk():
        direct = set()
        for source, to in _moves(step):
            if (number := int(source[2:]) if source[1] == "o" else held.get(source)) is None:
                continue
            if to[1] == "v":
                held[to] = number
            else:
                pairs.append((number, int(to[2:])))
                direct |= {pairs[-1]} if source[1] == "o" else set()
        for made in born([step]):
            for other in step.beside - {made}:
                if (other, made) not in direct:
                    rivals[made].add(other)
                    rivals[other].add(made)
    groups = {number: {number} for pair in pairs for number in pair}
    for first, second in pairs:
        if all(rivals[number].isdisjoint(groups[second]) for number in groups[first]):
            both = groups[first] | groups[second]
            groups.update(dict.fromkeys(both, both))
    for number, group in groups.items():
        buffers[number].home = min(group)
