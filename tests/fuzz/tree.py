"""A random program as the tree of the grammar's choices, and its source."""

from __future__ import annotations

import re
from dataclasses import dataclass

PARAMETERS = ("x", "y", "m", "n", "d", "z", "counts", "batch", "options", "origin", "mode")
GLOBAL_STATE = """\
LEVEL = 0
def set_level(level):
    global LEVEL
    LEVEL = level
"""
_NAME = re.compile(r"(?<![\w.'%])[A-Za-z_]\w*(?!['\w])")


@dataclass(frozen=True)
class Node:
    """Text and further nodes. The parts of a "block" and of "results" are a list, of which any may be dropped."""

    rule: str
    parts: tuple[str | Node, ...]


@dataclass(frozen=True)
class Program:
    body: Node
    starts: dict[str, str]  # The first value of each variable that it may use.

    def source(self):
        """A module that defines `make()`, which gives a new target."""
        body = self._render(self.body)
        body = f"{self._bindings(body)}\n{body}"
        used = names_in(body)
        parameters = ", ".join(name for name in PARAMETERS if name in used or name == "x")
        text = "from fuzz.library import *\n" + (GLOBAL_STATE if used & {"LEVEL", "set_level"} else "")
        if "self" in used:
            return text + f"class make(Stateful):\n    def forward(self, {parameters}):\n{_indented(body, 8)}\n"
        return text + f"def program({parameters}):\n{_indented(body, 4)}\nmake = lambda: program\n"

    def _bindings(self, text):
        used = names_in(text)
        return "; ".join(f"{name} = {start}" for name, start in self.starts.items() if name in used)

    def _render(self, node):
        if node.rule == "block":
            return "\n".join(map(self._render, node.parts)) or "pass"
        if node.rule == "results":
            return "".join(f"{self._render(part)}, " for part in node.parts).rstrip()
        text = ""
        for part in node.parts:
            if isinstance(part, Node):
                line = text[text.rfind("\n") + 1 :]
                part = self._render(part).replace("\n", "\n" + " " * (len(line) - len(line.lstrip())))
            text += part
        return self._with_scopes(text) if "def " in text else text

    def _with_scopes(self, text):
        shared = ", ".join(sorted(names_in(text) & self.starts.keys()))
        text = text.replace("<nonlocals>", shared and f"nonlocal {shared}")
        return text.replace("<locals>", self._bindings(text))


def names_in(text):
    return set(_NAME.findall(text))


def _indented(text, columns):
    return "\n".join(" " * columns + line for line in text.splitlines() if line.strip())
