"""Interprets expressions."""

from __future__ import annotations

import ast
import functools
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from anabranch.capture import prelude
from anabranch.capture.builtins import dicts, lists, sets, strings, tables, text
from anabranch.capture.flow import dropping, iteration
from anabranch.capture.interpreter import attributes, calls, definitions, keywords, operators, variables
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import Cursor, class_of
from anabranch.capture.pytorch import scripts
from anabranch.capture.syntax.desugar import Comprehension, Lambda
from anabranch.ir import ops

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


def evaluate(m: Machine, node: ast.expr) -> Any:
    handler = _EXPRESSIONS.get(type(node))
    if handler is None:
        remedy = "write `yield` as a statement, or as the whole right side of an assignment"
        if isinstance(node, (ast.Yield, ast.YieldFrom)):
            raise Refusal("the value of this `yield` is used inside an expression", remedy)
        raise Refusal(f"`{type(node).__name__}` expressions are not supported")
    if not m.plan.pooled:
        return handler(m, node)
    before = m.heap.now()
    value = handler(m, node)
    m.pools.evaluated(value, before)
    return value


def evaluate_test(m: Machine, node: ast.expr) -> Any:
    """The truth of an expression: a bool, known or not."""
    if isinstance(node, ast.BoolOp):
        return _chain(m, isinstance(node.op, ast.And), [lambda v=value: evaluate_test(m, v) for value in node.values])
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return ops.apply("not", evaluate_test(m, node.operand))
    if isinstance(node, ast.Compare):
        return _compare(m, node, test=True)
    return operators.truth(m, evaluate(m, node))


def _chain(m: Machine, conjunction: bool, steps: Sequence[Callable[[], Any]], test: bool = True) -> Any:
    """`a and b and ...`, or the same with `or`. Without `test`, the result is an operand and not its truth."""
    value = steps[0]()
    if len(steps) == 1:
        return value
    sides = [lambda: _chain(m, conjunction, steps[1:], test), lambda: (not conjunction) if test else m.refine(value)]
    then, otherwise = sides if conjunction else sides[::-1]
    return m.fork(value if test else operators.truth(m, value), then, otherwise)


def _compare(m: Machine, node: ast.Compare, test: bool = False) -> Any:
    return _compare_from(m, node, 0, evaluate(m, node.left), test)


def _compare_from(m: Machine, node: ast.Compare, place: int, left: Any, test: bool) -> Any:
    right = evaluate(m, node.comparators[place])
    value = operators.compare(m, type(node.ops[place]), left, right)
    value = operators.truth(m, value) if test else value
    if place + 1 == len(node.ops):
        return value
    return _chain(m, True, [lambda: value, lambda: _compare_from(m, node, place + 1, right, test)], test)


def _items(m: Machine, nodes: Sequence[ast.expr]) -> list[Any]:
    found: list[Any] = []
    for node in nodes:
        found += [_Spread(evaluate(m, node.value))] if isinstance(node, ast.Starred) else [evaluate(m, node)]
    return found


class _Spread:
    def __init__(self, value: Any) -> None:
        self.value = value


def _spread(m: Machine, items: list[Any], use: Callable[[list[Any]], Any]) -> Any:
    """`use` of the items with the starred ones spread. How many there are may differ from path to path."""
    if _Spread not in (kinds := list(map(type, items))):
        return use(items)
    place = kinds.index(_Spread)
    parts = iteration.as_tuple(m, items[place].value)
    return m.each(parts, lambda found: _spread(m, [*items[:place], *found, *items[place + 1 :]], use))


def _list(m: Machine, node: ast.List) -> Any:
    items = _items(m, node.elts)
    if not any(type(item) is _Spread for item in items):
        return lists.new(m, items, node)
    made = lists.new(m, (), node)
    for item in items:
        calls.call(m, list.extend, (made, item.value if type(item) is _Spread else (item,)))
    return made


def evaluate_iterable(m: Machine, node: ast.expr) -> Any:
    """Python loops over a frozen set in place of a display of constants, and that has an order of its own."""
    return getattr(node, "frozen", None) or evaluate(m, node)


def _set(m: Machine, node: ast.Set) -> Any:
    frozen = getattr(node, "frozen", None) if len(node.elts) > 2 else None  # Python copies a longer display from it.
    items, made = [_Spread(frozen)] if frozen else _items(m, node.elts), sets.new(m, (), node)
    for item in items:
        is_spread = type(item) is _Spread
        calls.call(m, set.update if is_spread else set.add, (made, item.value if is_spread else item))
    return made


def _with_keywords(
    m: Machine, named: Sequence[tuple[str | None, Any]], kwargs: dict[str, Any], use: Callable[[dict[str, Any]], Any]
) -> Any:
    if not named:
        return use(kwargs)
    name, value = named[0]
    add, more = (keywords.spread, value) if name is None else (keywords.join, {name: value})
    return add(m, kwargs, more, lambda found: _with_keywords(m, named[1:], found, use))


def _call(m: Machine, node: ast.Call) -> Any:
    beginning = m.heap.now()
    function = evaluate(m, node.func)
    before = m.heap.now()
    args = _items(m, node.args)
    made = [arg for arg, given in zip(args, node.args, strict=True) if isinstance(given, ast.Call)]
    temporaries = {id(arg) for arg in made if m.heap.is_newer(arg, before)}
    named = [(keyword.arg, evaluate(m, keyword.value)) for keyword in node.keywords]
    if function is zip and len(args) == 1 and type(args[0]) is _Spread and lists.is_open(m, args[0].value):
        function, args = prelude.iterables.transposed, [args[0].value]

    def finish(args: list[Any], kwargs: dict[str, Any]) -> Any:
        m.locate(getattr(node.func, "end_lineno", None) or node.lineno)
        m.calling, m.own_call = node, m.own_call if m.frame.code.is_internal else node
        m.temporaries = temporaries
        try:
            result = (keywords.call if kwargs else calls.call)(m, function, args, kwargs)
            result = scripts.number_from(m, function, args, result)
        finally:
            m.temporaries = set()
        if dropping.any_wait(m):
            is_python = class_of(function) in (types.FunctionType, types.MethodType)
            dying = [function, *args, *kwargs.values()]
            dropping.release(m, beginning, dying, dropping.held(m, beginning, result), at_once=not is_python)
        return result

    return _spread(m, args, lambda found: _with_keywords(m, named, {}, functools.partial(finish, found)))


def _dict(m: Machine, node: ast.Dict) -> Any:
    made = tables.begin(m, dicts.new(m, {}, node))
    for key, value in zip(node.keys, node.values, strict=True):
        if key is None:
            calls.call(m, dict.update, (made, evaluate(m, value)))
        else:
            operators.set_item(m, made, evaluate(m, key), evaluate(m, value))
    return made


def _formatted(m: Machine, node: ast.FormattedValue) -> Any:
    value, spec = evaluate(m, node.value), evaluate(m, node.format_spec) if node.format_spec else ""
    return text.formatted(m, value, "" if node.conversion < 0 else chr(node.conversion), spec)


def _joined(m: Machine, node: ast.JoinedStr) -> Any:
    pieces = [evaluate(m, value) for value in node.values]
    return strings.grown(m, text.joined(m, pieces)) if len(pieces) > 1 else text.joined(m, pieces)


def _named(m: Machine, node: ast.NamedExpr) -> Any:
    value = evaluate(m, node.value)
    variables.store(m, node.target.id, value)
    return value


def _conditional(m: Machine, node: ast.IfExp) -> Any:
    condition = evaluate_test(m, node.test)
    m.note("graph" if m.known(condition) is None else "static")
    return m.fork(condition, lambda: evaluate(m, node.body), lambda: evaluate(m, node.orelse))


def _comprehension(m: Machine, node: Comprehension) -> Any:
    before, iterable = m.heap.now(), evaluate_iterable(m, node.iterable)
    if m.frame.code.children[node.function].is_generator:
        iterable = iteration.iterator(m, iterable)
        if type(iterable) is Cursor and m.heap.is_newer(iterable, before) and not m.heap.changes(before):
            m.heap.write(iterable, "is_private", True)
    return calls.call(m, definitions.function(m, node.function), (iterable,))


def _unary(m: Machine, node: ast.UnaryOp) -> Any:
    if isinstance(node.op, ast.Not):
        return evaluate_test(m, node)
    return operators.unary(m, type(node.op), evaluate(m, node.operand))


def _boolean(m: Machine, node: ast.BoolOp) -> Any:
    return _chain(m, isinstance(node.op, ast.And), [lambda v=value: evaluate(m, v) for value in node.values], False)


_EXPRESSIONS: dict[type, Callable[[Machine, Any], Any]] = {
    ast.Constant: lambda m, node: node.value,
    ast.Name: lambda m, node: variables.load(m, node.id),
    ast.Attribute: lambda m, node: attributes.get(m, evaluate(m, node.value), node.attr),
    ast.Subscript: lambda m, node: operators.get_item(m, evaluate(m, node.value), evaluate(m, node.slice)),
    ast.Slice: lambda m, node: slice(*(part and evaluate(m, part) for part in (node.lower, node.upper, node.step))),
    ast.BinOp: lambda m, node: operators.binary(m, type(node.op), evaluate(m, node.left), evaluate(m, node.right)),
    ast.UnaryOp: _unary,
    ast.BoolOp: _boolean,
    ast.Compare: _compare,
    ast.IfExp: _conditional,
    ast.NamedExpr: _named,
    ast.Call: _call,
    ast.Tuple: lambda m, node: _spread(m, _items(m, node.elts), tuple),
    ast.List: _list,
    ast.Set: _set,
    ast.Dict: _dict,
    ast.JoinedStr: _joined,
    ast.FormattedValue: _formatted,
    Lambda: lambda m, node: definitions.function(m, node.function),
    Comprehension: _comprehension,
}
