"""Several trips of a loop as one, statement by statement.

A reduction is a chain in which each step waits for the last. Chains of different trips share nothing, so side by side
they keep the processor busy. No order of operations within a trip changes, and so no result.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

_DECLARED = re.compile(r"\s*\w+ (t\d+)\b")
_CONTROL = re.compile(r".*\{$|\s*(\}|(int n|i64 j|v_watch w)\d+ = .*)$")
_NAME = re.compile(r"\b[tjn]\d+\b")


def interleave(body: Sequence[str], own: Sequence[dict[str, str]]) -> list[str]:
    """The lines of a loop's body for several trips. `own` has each trip's C for the names that the loop defines.

    The bounds of inner loops must be the same in all trips, and a variable from outside must change in one statement.
    """
    declared = [found[1] for line in body if (found := _DECLARED.match(line))]
    trips = [{**{name: f"{name}_{place}" for name in declared}, **names} for place, names in enumerate(own)]
    return [text for line in body for text in ([line] if _CONTROL.match(line) else [_with(line, x) for x in trips])]


def _with(line: str, names: dict[str, str]) -> str:
    return _NAME.sub(lambda found: names.get(found[0], found[0]), line)
