"""The `match` statement."""

from __future__ import annotations

import ast
import collections.abc
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from anabranch.capture.flow import iteration
from anabranch.capture.interpreter import attributes, calls, expressions, operators, statements, variables
from anabranch.capture.interpreter.values import MISSING, class_of, without
from anabranch.capture.syntax.code import bound_names
from anabranch.ir import ops

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_MATCH_SELF = (bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)
Test = Callable[[], Any]


def match_statement(m: Machine, node: ast.Match) -> None:
    if m.frame.resuming:
        return statements.block(m, next(case.body for case in node.cases if case in m.frame.resuming))
    subject = expressions.evaluate(m, node.subject)

    def try_cases(cases: Sequence[ast.match_case]) -> None:
        if cases:
            case = cases[0]
            tests: list[Test] = [lambda: _matches_whole(m, case.pattern, subject)]
            tests += [lambda: expressions.evaluate_test(m, case.guard)] if case.guard else []  # type: ignore[arg-type]
            live = m.frame.code.live_out[node]
            m.fork(_all(m, tests), lambda: statements.block(m, case.body), lambda: try_cases(cases[1:]), live)

    try_cases(node.cases)


def _matches_whole(m: Machine, pattern: ast.pattern, subject: Any) -> Any:
    """The names are bound only once the whole pattern has matched."""
    names = {name for part in ast.walk(pattern) for name in bound_names(part) if name}

    def finish(matched: bool) -> bool:
        for name in sorted(names):
            if matched:
                variables.store(m, name, without(m.refine(m.heap.read(m.frame, f"case {name}")), MISSING))
            _hold(m, name, MISSING)
        return matched

    found = _matches(m, pattern, subject)
    return m.fork(found, lambda: finish(True), lambda: finish(False)) if names else found


def _hold(m: Machine, name: str, value: Any) -> None:
    m.heap.write(m.frame, f"case {name}", value)


def _all(m: Machine, tests: Sequence[Test]) -> Any:
    if len(tests) < 2:
        return tests[0]() if tests else True
    return m.fork(tests[0](), lambda: _all(m, tests[1:]), lambda: False)


def _each_matches(m: Machine, patterns: Sequence[ast.pattern], values: Sequence[Any]) -> Any:
    return _all(m, [lambda p=p, v=v: _matches(m, p, v) for p, v in zip(patterns, values, strict=True)])


def _matches(m: Machine, pattern: Any, value: Any) -> Any:
    match pattern:
        case ast.MatchValue(wanted):
            return operators.truth(m, operators.compare(m, ast.Eq, value, expressions.evaluate(m, wanted)))
        case ast.MatchSingleton(wanted):
            return operators.compare(m, ast.Is, value, wanted)
        case ast.MatchOr([first, *rest]):
            others = ast.MatchOr(rest) if len(rest) > 1 else rest[0]
            return m.fork(_matches(m, first, value), lambda: True, lambda: _matches(m, others, value))
        case ast.MatchAs(inner, name) if inner is not None:
            return _each_matches(m, [inner, ast.MatchAs(None, name)], [value, value])
        case ast.MatchAs(_, name) | ast.MatchStar(name):
            if name:
                _hold(m, name, value)
            return True
    return m.each(value, lambda option: _STRUCTURES[type(pattern)](m, pattern, option))


def _sequence(m: Machine, pattern: ast.MatchSequence, value: Any) -> Any:
    cls, parts = class_of(value), pattern.patterns
    if not issubclass(cls, collections.abc.Sequence) or issubclass(cls, (str, bytes)):
        return False
    star = next((place for place, part in enumerate(parts) if isinstance(part, ast.MatchStar)), None)
    length = calls.call(m, len, (value,))
    fits = ops.apply("eq", length, len(parts)) if star is None else ops.apply("le", len(parts) - 1, length)
    return _all(m, [lambda: fits, lambda: _each_matches(m, parts, iteration.unpack(m, value, len(parts), star))])


def _mapping(m: Machine, pattern: ast.MatchMapping, value: Any) -> Any:
    if not issubclass(class_of(value), collections.abc.Mapping):
        return False
    keys = [expressions.evaluate(m, key) for key in pattern.keys]

    def contents() -> Any:
        if pattern.rest:
            rest = calls.call(m, dict, (value,))
            for key in keys:
                operators.special(m, rest, "__delitem__", key)
            _hold(m, pattern.rest, rest)
        return _each_matches(m, pattern.patterns, [operators.get_item(m, value, key) for key in keys])

    return _all(m, [*(lambda key=key: operators.compare(m, ast.In, key, value) for key in keys), contents])


def _class(m: Machine, pattern: ast.MatchClass, value: Any) -> Any:
    cls = expressions.evaluate(m, pattern.cls)
    if not calls.call(m, isinstance, (value, cls)):
        return False
    if pattern.patterns and cls in _MATCH_SELF:
        return _matches(m, pattern.patterns[0], value)
    positional = calls.call(m, getattr, (cls, "__match_args__", ())) if pattern.patterns else ()
    names = [*positional[: len(pattern.patterns)], *pattern.kwd_attrs]
    found = [attributes.find(m, value, name) for name in names]
    present = [lambda part=part: m.each(part, lambda option: option is not MISSING) for part in found]
    parts = [*pattern.patterns, *pattern.kwd_patterns]
    return _all(m, [*present, lambda: _each_matches(m, parts, [without(part, MISSING) for part in found])])


_STRUCTURES: dict[type, Callable[[Machine, Any, Any], Any]] = {
    ast.MatchSequence: _sequence,
    ast.MatchMapping: _mapping,
    ast.MatchClass: _class,
}
