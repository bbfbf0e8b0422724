"""The notation of the grammar.

A rule has a name and a list of alternatives, which are Python with holes:

    <int>          one of the alternatives of the rule `int`
    <block:loop>   some statements, here in the context `loop`
    <variable>     the value of a variable that the program has used so far
    <locals>       a line that gives a nested function variables of its own
    <nonlocals>    a line that shares its variables with the function around it
    $              a number that is the same throughout the alternative, and another in each use

Where there is a rule `plain_int`, it takes the place of `int` more and more often as expressions nest. The first
alternative of a rule is its simplest. One that is listed twice is twice as likely.
"""

from dataclasses import dataclass, field
from typing import NamedTuple


class Variable(NamedTuple):
    """It is bound at the top of each function that uses it, and keeps its kind of value."""

    starts: list[str]  # Its possible first values, which read only arguments.
    shown: str = ""  # How it is returned or printed, if not as it is.


@dataclass(frozen=True)
class Theme:
    """A part of the language. It brings rules of its own, and more alternatives for those of `core`."""

    rules: dict[str, list[str]]
    variables: dict[str, Variable] = field(default_factory=dict)
    needs: tuple["Theme", ...] = ()
