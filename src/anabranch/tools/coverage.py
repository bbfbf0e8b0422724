"""Which sides of the source's branches an eager run takes."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import linecache
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from anabranch.ir import Location

Span = tuple[tuple[int, int], tuple[int, int]]  # (line, column) of the start and of the end.


def _span(first: Any, last: Any) -> Span:
    return (first.lineno, first.col_offset), (last.end_lineno, last.end_col_offset)


def _within(inner: Span, outer: Span | None) -> bool:
    return outer is not None and outer[0] <= inner[0] and inner[1] <= outer[1]


@dataclass(eq=False)
class _Branch:
    whole: Span
    test: Span | None  # None for a loop, of which only the body counts.
    body: Span
    taken: set[bool] = field(default_factory=set)

    @property
    def gap(self) -> str | None:
        if self.test is None:
            return None if self.taken else "the body never ran"
        gaps = {(): "never reached", (True,): "never false", (False,): "never true"}
        return gaps.get(tuple(self.taken))


def _branches(file: str) -> Iterator[_Branch]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.IfExp):
            yield _Branch(_span(node, node), _span(node.test, node.test), _span(node.body, node.body))
        elif isinstance(node, (ast.If, ast.While, ast.For)):
            test = _span(node.test, node.test) if isinstance(node, ast.If) else None
            yield _Branch(_span(node, node), test, _span(node.body[0], node.body[-1]))
        elif isinstance(node, ast.match_case):
            yield _Branch(_span(node.pattern, node.body[-1]), None, _span(node.body[0], node.body[-1]))


class Coverage:
    """Follows single instructions by their source positions, so that a branch on one line counts too."""

    def __init__(self) -> None:
        self.files: dict[str, list[_Branch]] = {}
        self.wanted: dict[tuple[str, int], Location] = {}
        self._roles = functools.cache(self._roles_in)

    def watch(self, places: Iterable[Location]) -> None:
        """Take in the branches and loops that start on these lines."""
        for place in places:
            self.wanted[place.file, place.line] = Location(place.file, place.line, place.function)
            if place.file not in self.files:
                self.files[place.file] = list(_branches(place.file))
        self._roles.cache_clear()

    def _watched(self, file: str) -> list[_Branch]:
        return [branch for branch in self.files[file] if (file, branch.whole[0][0]) in self.wanted]

    def untaken(self) -> list[tuple[Location, str]]:
        found = [(file, b.whole[0], b.gap) for file in self.files for b in self._watched(file) if b.gap]
        return [(self.wanted[file, start[0]], gap) for file, start, gap in sorted(found)]

    def _roles_in(self, code: CodeType) -> list[dict[_Branch, str]]:
        """For each instruction, the part that it is of each branch around it."""
        roles, branches = [], self._watched(code.co_filename)
        for line, end_line, column, end_column in code.co_positions():
            span: Any = (line, column), (end_line, end_column)
            if None in itertools.chain(*span):
                roles.append(dict.fromkeys(branches, "jump"))
                continue
            parts = (
                (b, "test" if _within(span, b.test) else "body" if _within(span, b.body) else "") for b in branches
            )
            roles.append({b: part or "jump" for b, part in parts if part or span == b.whole})
        return roles if any(role != "jump" for found in roles for role in found.values()) else []

    def _enter(self, frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_code.co_filename not in self.files or not (roles := self._roles(frame.f_code)):
            return None
        testing: dict[_Branch, int] = {}  # The offset at which each test under way began.

        def step(frame: FrameType, event: str, argument: Any) -> Any:
            if event == "exception":
                testing.clear()
            elif event in ("opcode", "return"):
                here = roles[frame.f_lasti // 2] if event == "opcode" else {}
                for branch, start in list(testing.items()):
                    if here.get(branch) not in ("test", "jump") or start == frame.f_lasti:
                        branch.taken.add(here.get(branch) == "body")
                        del testing[branch]
                for branch, role in here.items():
                    if role == "test":
                        testing.setdefault(branch, frame.f_lasti)
                    elif role == "body":
                        branch.taken.add(True)
            return step

        frame.f_trace = step
        frame.f_trace_opcodes = True
        return step

    @contextmanager
    def recording(self) -> Iterator[None]:
        previous, frame = sys.gettrace(), inspect.currentframe()
        if frame is not None:
            frame.f_trace_opcodes = True  # Python 3.12 sends such events only if a frame asked before `settrace`.
        sys.settrace(self._enter)
        try:
            yield
        finally:
            sys.settrace(previous)
