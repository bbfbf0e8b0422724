"""What the interpreter needs to know of a function before it runs: its scopes, its yields, and what is alive where."""

from __future__ import annotations

import ast
import functools
import inspect
import os
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.syntax import source
from anabranch.capture.syntax.desugar import Comprehension, desugar

EVERYTHING = -1  # As a set of variables: these are bit masks.
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes that run in the same scope as `node`. A nested definition is listed, but not its body."""
    pending = [node]
    while pending:
        node = pending.pop()
        yield node
        if isinstance(node, ast.FunctionDef):
            pending += [*node.decorator_list, *node.args.defaults, *filter(None, node.args.kw_defaults)]
        elif isinstance(node, ast.ClassDef):
            pending += [*node.decorator_list, *node.bases, *node.keywords]
        else:
            pending += ast.iter_child_nodes(node)


def bound_names(node: ast.AST) -> Sequence[str | None]:
    match node:
        case ast.Name(name, ast.Store() | ast.Del()) | ast.FunctionDef(name) | ast.ClassDef(name):
            return [name]
        case ast.alias(name, other):
            return [other or name.partition(".")[0]]
        case ast.ExceptHandler(name=bound) | ast.MatchAs(name=bound) | ast.MatchStar(bound):
            return [bound]
        case ast.MatchMapping(rest=rest):
            return [rest]
        case Comprehension() if isinstance(node.function.body[0], ast.Nonlocal):
            return node.function.body[0].names
    return []


def _notices_closing(node: ast.AST) -> bool:
    if not isinstance(node, ast.Try):
        return isinstance(node, ast.With)
    caught = [ast.unparse(clause.type) if clause.type else "BaseException" for clause in node.handlers]
    return bool(node.finalbody) or any("BaseException" in text or "GeneratorExit" in text for text in caught)


class Code:
    """A function, or the body of a class."""

    def __init__(self, node: ast.FunctionDef | ast.ClassDef, file: str) -> None:
        self.node: Any = node
        self.file, self.name = file, node.name
        self.is_internal = file.startswith((_PACKAGE, "<anabranch"))
        self.parameters: list[str] = []
        if isinstance(node, ast.FunctionDef):
            given = node.args
            every = [*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg]
            self.parameters = [parameter.arg for parameter in every if parameter]
            self.positional = len(given.posonlyargs) + len(given.args)
        nodes = [inner for statement in node.body for inner in _own_nodes(statement)]
        self.children = {n: Code(n, file) for n in nodes if isinstance(n, (ast.FunctionDef, ast.ClassDef))}
        self.parent: Code | None = None
        for child in self.children.values():
            child.parent = self
        self.globals = {name for n in nodes if isinstance(n, ast.Global) for name in n.names}
        shared = {name for n in nodes if isinstance(n, ast.Nonlocal) for name in n.names}
        bound = {*self.parameters, *(name for n in nodes for name in bound_names(n) if name)} - shared - self.globals
        inner: set[str] = {name for child in self.children.values() for name in child.outer}
        used = {n.id for n in nodes if isinstance(n, ast.Name)} | shared
        used |= {"__class__"} if "super" in used else set()
        visible = {"__class__"} if isinstance(node, ast.ClassDef) else bound  # To the functions defined here.
        self.cells = sorted(inner & visible)
        # Free variables and globals.
        self.outer: list[str] = sorted(((used - bound) | (inner - visible)) - self.globals)
        self.bits = {name: 1 << place for place, name in enumerate(sorted(bound - set(self.cells)))}
        self.is_generator = any(isinstance(n, (ast.Yield, ast.YieldFrom)) for n in nodes)
        self.live_in: dict[ast.AST, int] = {}  # For a loop, at its test.
        self.live_out: dict[ast.AST, int] = {}
        self._summaries: dict[ast.AST, tuple[int, int]] = {}
        always = EVERYTHING if "locals" in used or "vars" in used else 0
        self._block(node.body, EVERYTHING if isinstance(node, ast.ClassDef) else 0, (0, 0), always)

    @functools.cached_property
    def around(self) -> dict[ast.AST, frozenset[ast.AST]]:
        """For each statement, itself and the statements and clauses that hold it."""
        found: dict[ast.AST, frozenset[ast.AST]] = {}

        def visit(node: ast.AST, path: frozenset[ast.AST]) -> None:
            for child in ast.iter_child_nodes(node):
                if not isinstance(child, (ast.expr, ast.FunctionDef, ast.ClassDef)):
                    found[child] = path | {child}
                    visit(child, found[child])

        visit(self.node, frozenset())
        return found

    @functools.cached_property
    def protected_yields(self) -> frozenset[ast.AST]:
        """The `yield` statements at which closing the generator runs some of its code."""
        stops = (node for node in self.around if isinstance(getattr(node, "value", None), ast.Yield))
        return frozenset(node for node in stops if any(map(_notices_closing, self.around[node])))

    @functools.cache  # noqa: B019  (codes live as long as the process)
    def continues(self, loop: ast.AST) -> bool:
        return any(isinstance(node, ast.Continue) for node in ast.walk(loop))

    def owns(self, name: str) -> bool:
        """Whether Python counts a shared variable as local. From 3.12, a comprehension runs in its parent's frame."""
        is_inlined = sys.version_info >= (3, 12) and self.name == "<comprehension>" and not self.is_generator
        return name in self.cells or (is_inlined and self.parent is not None and self.parent.owns(name))

    def _reads(self, *nodes: ast.AST | None) -> int:
        mask = 0
        for node in filter(None, nodes):
            for inner in _own_nodes(node):
                if isinstance(inner, ast.Name) and not isinstance(inner.ctx, ast.Store):
                    mask |= self.bits.get(inner.id, 0)
                elif isinstance(inner, ast.AugAssign) and isinstance(inner.target, ast.Name):
                    mask |= self.bits.get(inner.target.id, 0)
                if isinstance(inner, ast.Name) and inner.id == "super" and self.parameters:
                    mask |= self.bits.get(self.parameters[0], 0)
        return mask

    def _kills(self, target: ast.AST) -> int:
        if isinstance(target, (ast.Tuple, ast.List)):
            return functools.reduce(int.__or__, map(self._kills, target.elts), 0)
        return self.bits.get(target.id, 0) if isinstance(target, ast.Name) else 0

    def _block(self, body: Sequence[ast.stmt], live: int, loop: tuple[int, int], always: int) -> int:
        """What is alive before `body`. `loop` is that at `break` and at `continue`; `always` is what handlers read."""
        for node in reversed(body):
            self.live_out[node] = live | always
            self.live_in[node] = live = self._statement(node, live, loop, always) | always
        return live

    def _statement(self, node: ast.stmt, live: int, loop: tuple[int, int], always: int) -> int:
        match node:
            case ast.If(test, body, orelse):
                return (
                    self._reads(test) | self._block(body, live, loop, always) | self._block(orelse, live, loop, always)
                )
            case ast.While() | ast.For():
                return self._loop(node, live, loop, always)
            case ast.Try(body, handlers, orelse, final):
                always |= self._reads(*handlers, *final) | live | loop[0] | loop[1]
                for block in (final, orelse, *(handler.body for handler in handlers)):
                    live |= self._block(block, live, loop, always)
                return self._block(body, live, loop, always)
            case ast.With(items, body):
                return self._reads(*items) | self._block(body, live, loop, always | live)
            case ast.Match(subject, cases):
                before = live | self._reads(subject)
                for case in cases:
                    before |= self._reads(case.pattern, case.guard) | self._block(case.body, live, loop, always)
                return before
            case ast.Break() | ast.Continue():
                return loop[isinstance(node, ast.Continue)]
            case ast.Return() | ast.Raise():
                return self._reads(node)
            case ast.Assign(targets):
                live &= ~self._kills(ast.Tuple(targets))
        return live | self._reads(node)

    def _loop(self, node: ast.While | ast.For, live: int, outer: tuple[int, int], always: int) -> int:
        endless = isinstance(node, ast.While) and isinstance(node.test, ast.Constant) and node.test.value
        head = 0 if endless else self._block(node.orelse, live, outer, always)
        head |= self._reads(node.test if isinstance(node, ast.While) else node.target)
        killed = self._kills(node.target) if isinstance(node, ast.For) else 0
        read, kept = self._summary(node)
        head |= (read | live & kept | always) & ~killed
        self._block(node.body, head, (live, head), always)
        return head | self._reads(getattr(node, "iter", None))

    def _summary(self, loop: ast.While | ast.For) -> tuple[int, int]:
        """The variables that the body may read before it writes them, and those that may reach a `break` unwritten.

        Neither depends on what follows the loop, so nested loops need each only once.
        """
        if loop not in self._summaries:
            read, kept = (self._block(loop.body, 0, (at_break, 0), 0) for at_break in (0, EVERYTHING))
            self._summaries[loop] = read, kept
        return self._summaries[loop]


_codes: dict[int, tuple[types.CodeType, Code]] = {}


def code_of(code: types.CodeType, scope: dict[str, Any]) -> Code:
    if id(code) not in _codes:
        if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
            raise Refusal(f"`{code.co_qualname}` is asynchronous")
        file = code.co_filename
        _codes[id(code)] = code, Code(desugar(*source.find(code, scope)), file)
    return _codes[id(code)][1]
