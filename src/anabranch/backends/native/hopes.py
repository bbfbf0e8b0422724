"""Checks that an innermost loop makes once, before its first trip, in the hope of passing them for all trips.

An index that is linear in a counter stays in range if it is so at both ends of the counter's span. Where only the run
can tell, the check stays in its place behind a flag, and the loop is written twice: with the flag set, and without.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from anabranch.backends.native import poly
from anabranch.backends.native.poly import Size

_LARGEST_SCALE = 2**31  # So that no sum leaves 128 bits.


@dataclass
class Hopes:
    flag: str
    fixed: set[str]  # The variables that no trip changes.
    spans: dict[str, tuple[Size, Size]]  # Of the others, while the flag is set.
    naturals: dict[Size, None] = field(default_factory=dict)

    def add(self, *sizes: Size) -> bool:
        """Whether the flag now stands for none of these being negative."""
        bounds = [poly.least(size, self.spans) for size in sizes]
        if not all(map(self._can_be_tested, bounds)):
            return False
        self.naturals.update(dict.fromkeys(bound for bound in bounds if not isinstance(bound, int)))
        return True

    def _can_be_tested(self, bound: Size) -> bool:
        if isinstance(bound, int):
            return bound >= 0
        return all(
            len(names) == 1 and names[0] in self.fixed and abs(scale) < _LARGEST_SCALE if names else abs(scale) < 2**100
            for names, scale in bound.terms
        )

    @property
    def test(self) -> str:
        """The C of the flag's value."""
        rows = map(poly.terms, self.naturals)
        sums = (" + ".join(" * ".join([_wide(scale), *names]) for names, scale in row) for row in rows)
        return " && ".join(f"{each} >= 0" for each in sums) or "1"


def _wide(number: int) -> str:
    high, low = divmod(number, 2**62)
    return f"(__int128){number}" if abs(number) < 2**63 else f"(((__int128)1 << 62) * {high} + {low})"
