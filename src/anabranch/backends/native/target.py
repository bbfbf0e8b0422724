"""The facts about a machine by which code is planned. They change how fast it runs, never whether it runs."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    lanes: int = 16  # Of the widest vector. The code is right for any width that divides this.
    first_cache: int = 32 << 10  # Bytes, for each core.
    second_cache: int = 256 << 10
    instructions_per_nanosecond: int = 2
    multiply_add: float = 0.02  # Nanoseconds, within a matrix product.
    thread_hand_off: float = 10_000  # Nanoseconds of work below which a kernel is not worth sharing among threads.
    byte_between_cores: float = 0.6  # Nanoseconds to move a byte from one core's cache to another's.


CPU = Target()
