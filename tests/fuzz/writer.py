"""Writes random programs by the grammar."""

from __future__ import annotations

import functools
import itertools
import re
from typing import NamedTuple

from fuzz.grammar import THEMES, WEIGHTS, core
from fuzz.tree import Node, Program, names_in

HOLE = re.compile(r"<([a-z_:]+)>")
PLAIN_BY_DEPTH = (0.5, 0.85, 1.0)  # How likely an expression is to be plain, by how many are around it.
COMPOUNDS = (1, 1, 1, 2, 2)  # How many compound statements a program has.
LARGE_SHARE, LARGE_COMPOUNDS = 0.01, 5
SPARE_SHARE = 0.3  # Of the programs, those that set a variable aside.
RETURNED_SHARES = (0.4, 0.7, 0.9)  # Of a program's variables.
DEEPEST = 3  # Compound statements inside one another.


class Place(NamedTuple):
    """Where in the program something is written."""

    function: str = "main"
    loop: str | None = None
    statement_depth: int = 0
    expression_depth: int = 0

    def inside(self, context):
        if context in core.FUNCTIONS:
            return self._replace(function=context, loop=None)
        return self._replace(loop=context or self.loop)


@functools.cache
def pieces(alternative):
    """Text and holes in turn, and the names in the text."""
    found = HOLE.split(alternative)
    return found, sorted(names_in(" ".join(found[::2])))


class Writer:
    def __init__(self, random, themes):
        self.random = random
        chosen = [THEMES[name] for name in themes]
        self.themes = [core.CORE, *chosen]
        self.needed = []  # Themes that lend only their own rules, and add to no other.
        while chosen := [needed for theme in chosen for needed in theme.needs]:
            self.needed += chosen
        self.variables = {name: found for theme in self.themes + self.needed for name, found in theme.variables.items()}
        self.used = {}  # The variables so far, in order.
        self.has_spare = False  # Whether the spare variable waits for its one read.
        self.numbers = itertools.count(1)
        self.compounds = LARGE_COMPOUNDS if random.random() < LARGE_SHARE else random.choice(COMPOUNDS)

    def program(self):
        place, statements = Place(), []
        if self.offers("opening", place) and self.random.random() < 0.2:
            statements.append(self.expand("opening", place))
        if self.random.random() < SPARE_SHARE:
            statements.append(self.expand("set_aside", place))
            self.has_spare = True
        while self.compounds or len(statements) < 2:
            statements.append(self.statement(place))
        # A program that returned every variable would keep them all alive, and so hide faults of liveness.
        share = self.random.choice(RETURNED_SHARES)
        kept = [name for name in self.used if name == "trace" or self.random.random() < share]
        results = Node("results", tuple(self.shown(name) for name in kept or list(self.used)[-1:]))
        body = Node("program", (Node("block", tuple(statements)), "\nreturn ", results))
        return Program(body, {name: self.random.choice(found.starts) for name, found in self.variables.items()})

    def shown(self, name):
        return Node("variable", (self.variables[name].shown or name,))

    def block(self, place):
        place = place._replace(statement_depth=place.statement_depth + 1)
        statements = [self.statement(place) for _ in range(self.random.choice((1, 1, 1, 2, 2)))]
        if self.random.random() < 0.08:
            statements.append(self.expand("exit", place))
        return Node("block", tuple(statements))

    def statement(self, place):
        if self.compounds and place.statement_depth < DEEPEST and self.random.random() < 0.55:
            self.compounds -= 1
            return self.expand("compound", place)
        if self.has_spare and place.function == "main" and self.random.random() < 0.15:
            return self.expand("overwrite", place)
        return self.expand("jump" if self.random.random() < (0.3 if place.loop else 0.08) else "simple", place)

    def offers(self, rule, place):
        """The alternatives of each theme and context that has the rule."""
        loops = [core.LOOPS[place.loop]] * 5 if place.loop else []  # Most exits in a loop are its own.
        themes = [*self.themes, core.FUNCTIONS[place.function], *loops]
        found = [theme.rules[rule] for theme in themes if rule in theme.rules]
        return found or [theme.rules[rule] for theme in self.needed if rule in theme.rules]

    def expand(self, rule, place):
        if rule == "int" and self.has_spare and place.function == "main" and self.random.random() < 0.2:
            self.has_spare = False
            return Node(rule, ("spare",))
        offers = self.offers(rule, place)
        if plain := self.offers(f"plain_{rule}", place):
            if self.random.random() < PLAIN_BY_DEPTH[min(place.expression_depth, len(PLAIN_BY_DEPTH) - 1)]:
                offers = plain
            place = place._replace(expression_depth=place.expression_depth + 1)
        alternative = self.random.choice(self.random.choice(offers))
        parts, names = pieces(alternative)
        self.used |= dict.fromkeys(name for name in names if name in self.variables)
        number = str(next(self.numbers)) if "$" in alternative else ""
        filled = (self.fill(part, place) if at % 2 else part.replace("$", number) for at, part in enumerate(parts))
        return Node(rule, tuple(filled))

    def fill(self, hole, place):
        rule, _, context = hole.partition(":")
        place = place.inside(context)
        if rule == "block":
            return self.block(place)
        if rule == "variable":
            return self.shown(self.random.choice(list(self.used) or ["i"]))
        return f"<{rule}>" if rule in ("locals", "nonlocals") else self.expand(rule, place)


def write(random, themes=tuple(THEMES)):
    """A program with some of these themes."""
    chosen = random.choices(themes, [WEIGHTS.get(name, 1) for name in themes], k=random.choice((1, 2)))
    return Writer(random, dict.fromkeys(chosen)).program()
