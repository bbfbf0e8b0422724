"""Finds the syntax tree of a function, and proves that it is the code that is loaded."""

from __future__ import annotations
import __future__

import ast
import dis
import functools
import inspect
import linecache
import sys
import tokenize
import types
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from anabranch.capture.interpreter.signals import Refusal
from anabranch.ir.explaining import FromOutside

Function = ast.FunctionDef | ast.Lambda
# Instructions that depend on what else was compiled with the function, not on what it does.
_INCIDENTAL = {"EXTENDED_ARG", "PUSH_NULL", "NOP", "RESUME", "CACHE", "PRECALL"}
_KIND_FLAGS = (
    inspect.CO_VARARGS
    | inspect.CO_VARKEYWORDS
    | inspect.CO_GENERATOR
    | inspect.CO_COROUTINE
    | inspect.CO_ASYNC_GENERATOR
)


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from _codes(constant)


def _first_line(node: Function) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))])


class _File:
    """One text, parsed and compiled."""

    def __init__(self, text: str, flags: int) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
            code = compile(tree, "<source>", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        self.codes = list(_codes(code))
        self.tree, self.has_lambdas = tree, False
        self.nodes: dict[tuple[str, int], list[tuple[Function, str]]] = {}
        self._index(tree, "")

    def _index(self, node: ast.AST, owner: str) -> None:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.Lambda if self.has_lambdas else ast.FunctionDef):
                name = getattr(child, "name", "<lambda>")
                self.nodes.setdefault((name, _first_line(child)), []).append((child, owner))
            if self.has_lambdas or not isinstance(child, ast.expr):
                self._index(child, child.name if isinstance(child, ast.ClassDef) else owner)

    def candidates(self, code: types.CodeType) -> list[types.CodeType]:
        """Those of its name. A decorator may rename its wrapper's code, so a nested one is found by its line too."""
        line = code.co_firstlineno if code.co_flags & inspect.CO_NESTED else None
        return [other for other in self.codes if other.co_name == code.co_name or other.co_firstlineno == line]

    def node_of(self, code: types.CodeType) -> tuple[Function, str] | None:
        if code.co_name == "<lambda>" and not self.has_lambdas:
            self.has_lambdas = True
            self._index(self.tree, "")
        nodes = self.nodes.get((code.co_name, code.co_firstlineno), [])
        if len(nodes) > 1:  # Lambdas that share a line: take the innermost whose body holds all the instructions.
            spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if c is not None and (a, c) != (b, d)]
            if not spans:
                return None
            start, end = min(span[0] for span in spans), max(span[1] for span in spans)
            bodies = [(node.body, node, owner) for node, owner in nodes if isinstance(node, ast.Lambda)]
            nodes = [
                (node, owner)
                for body, node, owner in reversed(bodies)
                if (body.lineno, body.col_offset) <= start and end <= (body.end_lineno, body.end_col_offset)
            ]
        return nodes[0] if nodes else None


@functools.lru_cache(maxsize=128)
def _parse(text: str, flags: int) -> _File | None:
    try:
        return _File(text, flags)
    except (SyntaxError, ValueError):
        return None


def _texts(code: types.CodeType, scope: dict[str, Any]) -> Iterator[str]:
    """What the code's file may have held when it was compiled."""
    file = code.co_filename
    if hasattr(linecache, "_getlines_from_code"):  # Where the prompt and `-c` keep their text, from Python 3.13 on.
        yield from filter(None, ["".join(linecache._getlines_from_code(code))])
    if lines := linecache.getlines(file, scope):
        yield "".join(lines).removeprefix("\ufeff")
    if file == "<string>":
        yield from (word.removeprefix("-c") for word in sys.orig_argv[1:])
    if file.startswith("<frozen "):
        file = scope.get("__file__", file)
    try:
        with tokenize.open(file) as stream:
            yield stream.read()
    except (OSError, SyntaxError, ValueError):
        return


def _fingerprint(code: types.CodeType, skipped: set[int], base: int) -> list[Any]:
    """The instructions and where they stand, without the lines in `skipped`, which count from `base`."""
    count = code.co_argcount + code.co_kwonlyargcount
    found: list[Any] = [code.co_varnames[:count], code.co_posonlyargcount, code.co_flags & _KIND_FLAGS]
    for step in dis.get_instructions(code):
        place = step.positions
        if step.opname in _INCIDENTAL or not place or place.lineno is None or place.lineno - base in skipped:
            continue
        jumps = step.opcode in dis.hasjrel
        if skipped and (jumps or step.opname.startswith("RETURN") or step.argval is None):
            continue  # What follows a rewritten `assert` is laid out in another way.
        argument = step.argval
        if isinstance(argument, types.CodeType):
            argument = _fingerprint(argument, skipped, base)
        elif step.opname == "KW_NAMES":
            argument = code.co_consts[step.arg or 0]
        elif isinstance(argument, frozenset):
            argument = sorted(map(repr, argument))
        name = step.opname.replace("LOAD_METHOD", "LOAD_ATTR")
        found.append((name, None if jumps else repr(argument), place.end_col_offset))
    return found


def _same_code(loaded: types.CodeType, compiled: types.CodeType, node: Function) -> bool:
    if loaded == compiled:
        return True
    skipped: set[int] = set()
    if any("@pytest_ar" in code.co_names for code in (loaded, *_codes(loaded))):  # pytest rewrites every `assert`.
        for statement in ast.walk(node):
            if isinstance(statement, ast.Assert):
                lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
                skipped.update(line - compiled.co_firstlineno for line in lines)
    first, second = (_fingerprint(code, skipped, code.co_firstlineno) for code in (loaded, compiled))
    return first == second


def find(code: types.CodeType, scope: dict[str, Any]) -> tuple[Function, str]:
    """The definition that compiles to `code`, and the name of the class around it."""
    flags, seen = code.co_flags & __future__.annotations.compiler_flag, False
    for text in _texts(code, scope):
        seen = seen or not code.co_filename.startswith("<")
        file = _parse(text, flags)
        candidates = file.candidates(code) if file else []
        for compiled in sorted(candidates, key=lambda other: abs(other.co_firstlineno - code.co_firstlineno)):
            found = file and file.node_of(compiled)
            if found and _same_code(code, compiled, found[0]):
                return found
    name = code.co_qualname
    if seen:
        raise Refusal(
            f"the source of `{name}` in {code.co_filename} is not the code that is loaded",
            FromOutside("the file has changed since it was imported: import it again, or restart Python"),
        )
    raise Refusal(
        f"the source of `{name}` ({code.co_filename}) is not available",
        "define it in a file or a notebook cell; text given to `exec`, or typed at the prompt before Python 3.13, "
        "is not kept",
    )


def signature_of(target: Any) -> inspect.Signature:
    """The signature of a callable or of a module's `forward`. Annotations may name what does not exist yet."""
    function = target.forward if isinstance(target, torch.nn.Module) else target
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)
