"""Finds the syntax tree of a function, and proves that it is the code that is loaded."""

from __future__ import annotations
import __future__

import ast
import contextlib
import copy
import dis
import functools
import inspect
import io
import itertools
import linecache
import re
import sys
import tokenize
import types
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from anabranch.capture.interpreter.signals import Refusal
from anabranch.ir.explaining import FromOutside
from anabranch.torchlib import private

Function = ast.FunctionDef | ast.Lambda
# Instructions that depend on what else was compiled with the function, not on what it does.
_INCIDENTAL = {"EXTENDED_ARG", "PUSH_NULL", "NOP", "RESUME", "CACHE", "PRECALL"}
_PLAIN_OR_ASYNC = inspect.CO_NEWLOCALS | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_START = re.compile(r"\s*(@|def\b)")
_KIND_FLAGS = (
    inspect.CO_VARARGS
    | inspect.CO_VARKEYWORDS
    | inspect.CO_GENERATOR
    | inspect.CO_COROUTINE
    | inspect.CO_ASYNC_GENERATOR
)


def _codes(code: types.CodeType, owner: str = "") -> Iterator[tuple[types.CodeType, str]]:
    """The code objects inside one, each with the name of the class around it."""
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant, owner
            yield from _codes(constant, owner if constant.co_flags & inspect.CO_NEWLOCALS else constant.co_name)


class _File:
    """One text, compiled. Only the definitions that are asked for are parsed, since syntax trees are slow to make."""

    def __init__(self, text: str, flags: int) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            code = compile(text, "<source>", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        self.text, self.lines = text, io.StringIO(text, None).readlines()
        self.codes = list(_codes(code))

    def candidates(self, code: types.CodeType) -> list[tuple[types.CodeType, str]]:
        """Those of its name. Libraries rename code, as a decorator does its wrapper's. Such code is found by line."""
        may_be_renamed = code.co_flags & inspect.CO_NESTED or not code.co_name.isidentifier()
        line = code.co_firstlineno if may_be_renamed else None
        return [pair for pair in self.codes if pair[0].co_name == code.co_name or pair[0].co_firstlineno == line]

    def node_of(self, code: types.CodeType) -> Function | None:
        """A tree of its own."""
        if code.co_name == "<lambda>":
            return copy.deepcopy(self._lambda(code))
        is_function = code.co_flags & _PLAIN_OR_ASYNC == inspect.CO_NEWLOCALS and code.co_name.isidentifier()
        return self._definition(code) if is_function else None

    def _definition(self, code: types.CodeType) -> Function | None:
        """It ends before the first line that is indented no further, and is not inside a string or a bracket."""
        starts = (at for at in reversed(range(code.co_firstlineno)) if _START.match(self.lines[at]))
        first = next(starts, 0)  # A decorator in brackets begins before its line.
        depth, last = _indent(self.lines[first]), max(line or 0 for *_, line in code.co_lines())
        head = "\n" * (first - 1) + "if True:\n" if depth else "\n" * first
        ends = (at for at in range(last, len(self.lines)) if self.lines[at].lstrip()[:1] not in ("", "#"))
        for end in itertools.chain((at for at in ends if _indent(self.lines[at]) <= depth), [None]):
            with contextlib.suppress(SyntaxError):
                nodes = ast.walk(_tree(head + "".join(self.lines[first:end])))
                return next((node for node in nodes if isinstance(node, ast.FunctionDef)), None)
        return None

    @functools.cached_property
    def _lambdas(self) -> list[ast.Lambda]:
        return [node for node in ast.walk(_tree(self.text)) if isinstance(node, ast.Lambda)]

    def _lambda(self, code: types.CodeType) -> ast.Lambda | None:
        nodes = [node for node in self._lambdas if node.lineno == code.co_firstlineno]
        if len(nodes) > 1:  # They share a line: take the innermost whose body holds all the instructions.
            spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if c is not None and (a, c) != (b, d)]
            if not spans:
                return None
            start, end = min(span[0] for span in spans), max(span[1] for span in spans)
            nodes = [
                node
                for node in reversed(nodes)
                if (node.body.lineno, node.body.col_offset) <= start
                and end <= (node.body.end_lineno, node.body.end_col_offset)
            ]
        return nodes[0] if nodes else None


def _indent(line: str) -> int:
    return len(line.lstrip("\f")) - len(line.lstrip())


def _tree(text: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(text)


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
    codes = [loaded, *(code for code, _ in _codes(loaded))]
    if any("@pytest_ar" in code.co_names for code in codes):  # pytest rewrites every `assert`.
        for statement in ast.walk(node):
            if isinstance(statement, ast.Assert):
                lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
                skipped.update(line - compiled.co_firstlineno for line in lines)
    first, second = (_fingerprint(code, skipped, code.co_firstlineno) for code in (loaded, compiled))
    return first == second


def _attach_frozen_sets(node: Function, code: types.CodeType) -> None:
    """Python keeps a display of constants as a frozen set, whose order differs once it is read from a `.pyc`."""
    codes = [code, *(inner for inner, _ in _codes(code))]
    loaded = {frozenset(map(repr, x)): x for each in codes for x in each.co_consts if type(x) is frozenset}
    for display in ast.walk(node) if loaded else ():
        if isinstance(display, ast.Set):
            with contextlib.suppress(ValueError, TypeError):  # Then it is no display of constants.
                vars(display)["frozen"] = loaded.get(frozenset(map(repr, ast.literal_eval(display))))


def find(code: types.CodeType, scope: dict[str, Any]) -> tuple[Function, str]:
    """The definition that compiles to `code`, and the name of the class around it."""
    flags, seen = code.co_flags & __future__.annotations.compiler_flag, False
    for text in _texts(code, scope):
        seen = seen or not code.co_filename.startswith("<")
        file = _parse(text, flags)
        candidates = file.candidates(code) if file else []
        for compiled, owner in sorted(candidates, key=lambda pair: abs(pair[0].co_firstlineno - code.co_firstlineno)):
            node = file and file.node_of(compiled)
            if node and _same_code(code, compiled, node):
                _attach_frozen_sets(node, code)
                return node, owner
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
    """The signature of a callable, or of a module's `forward` unless the module's own `__call__` names parameters."""
    if not isinstance(target, torch.nn.Module):
        return _signature(target)
    if not private.has_own_call(target):
        return _signature(target.forward)
    own = _signature(target.__call__)
    if any(x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in own.parameters.values()):
        return own
    named = _signature(target.forward)  # The call may give those other defaults.
    return named.replace(parameters=[x.replace(default=x.empty) for x in named.parameters.values()])


def _signature(function: Any) -> inspect.Signature:
    """Annotations may name what does not exist yet."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return inspect.signature(function)
