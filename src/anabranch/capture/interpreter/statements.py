"""Interprets statements."""

from __future__ import annotations

import ast
import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from anabranch.capture.flow import exceptions, generators, iteration, loops
from anabranch.capture.flow.paths import leave
from anabranch.capture.interpreter import attributes, definitions, destructuring, expressions, operators, variables
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import MISSING
from anabranch.guards import Predicate

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine


def block(m: Machine, body: Sequence[ast.stmt]) -> None:
    frame, depth = m.frame, len(m.open_branches)
    for node in body:
        if frame.resuming and node not in frame.resuming:
            continue
        m.locate(node.lineno)
        handler = _STATEMENTS.get(type(node))
        if handler is None:
            raise Refusal(f"the statement `{ast.unparse(node).splitlines()[0]}` is not supported")
        handler(m, node)
        m.flatten_branches(depth, frame.code.live_out[node])


def holds_resumption(m: Machine, body: Sequence[ast.AST]) -> bool:
    """Whether the generator that is being resumed stopped inside these statements."""
    return any(node in m.frame.resuming for node in body)


def assign(m: Machine, target: ast.expr, value: Any) -> None:
    match target:
        case ast.Name(name):
            variables.store(m, name, value)
        case ast.Attribute(owner, name):
            attributes.assign(m, expressions.evaluate(m, owner), name, value)
        case ast.Subscript(owner, key):
            operators.set_item(m, expressions.evaluate(m, owner), expressions.evaluate(m, key), value)
        case ast.Tuple(targets) | ast.List(targets):
            star = next((place for place, item in enumerate(targets) if isinstance(item, ast.Starred)), None)
            for item, part in zip(targets, iteration.unpack(m, value, len(targets), star), strict=True):
                assign(m, item.value if isinstance(item, ast.Starred) else item, part)


def _assign(m: Machine, node: ast.Assign) -> None:
    value = (
        generators.yield_value(m, node) if isinstance(node.value, ast.Yield) else expressions.evaluate(m, node.value)
    )
    for target in node.targets:
        assign(m, target, value)


def _augmented(m: Machine, node: ast.AugAssign) -> None:
    def combined(old: Any) -> Any:
        return operators.binary(m, type(node.op), old, expressions.evaluate(m, node.value), in_place=True)

    match node.target:
        case ast.Name(name):
            variables.store(m, name, combined(variables.load(m, name)))
        case ast.Attribute(owner_node, name):
            owner = expressions.evaluate(m, owner_node)
            attributes.assign(m, owner, name, combined(attributes.get(m, owner, name)))
        case ast.Subscript(owner_node, key_node):
            owner, key = expressions.evaluate(m, owner_node), expressions.evaluate(m, key_node)
            operators.set_item(m, owner, key, combined(operators.get_item(m, owner, key)))


def _delete(m: Machine, node: ast.Delete) -> None:
    for target in node.targets:
        match target:
            case ast.Name(name):
                variables.load(m, name)
                variables.store(m, name, MISSING)
            case ast.Attribute(owner, name):
                attributes.assign(m, expressions.evaluate(m, owner), name, MISSING)
            case ast.Subscript(owner, key):
                operators.special(m, expressions.evaluate(m, owner), "__delitem__", expressions.evaluate(m, key))
            case ast.Tuple(targets) | ast.List(targets):
                _delete(m, ast.Delete(targets))


def _expression(m: Machine, node: ast.Expr) -> None:
    if isinstance(node.value, ast.Yield):
        generators.yield_value(m, node)
    elif not isinstance(node.value, ast.Constant):
        outer, m.discarded = m.discarded, node.value
        try:
            expressions.evaluate(m, node.value)
        finally:
            m.discarded = outer


def _if(m: Machine, node: ast.If) -> None:
    if m.frame.resuming:
        return block(m, node.body if holds_resumption(m, node.body) else node.orelse)
    condition = expressions.evaluate_test(m, node.test)
    m.locate(node.lineno)
    m.note("graph" if m.known(condition) is None else "static")
    m.fork(condition, lambda: block(m, node.body), lambda: block(m, node.orelse), m.frame.code.live_out[node])


def _import(m: Machine, name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        m.throw(type(error), *error.args)
    finally:
        loaded = m.outside.constant(sys.modules, "sys.modules")
        entry = loaded.step(loaded.path.entry(name), f"[{name!r}]")
        m.outside.guard(entry, Predicate.IS, sys.modules.get(name, MISSING))


def _import_statement(m: Machine, node: ast.Import) -> None:
    for alias in node.names:
        module, first = _import(m, alias.name), alias.name.partition(".")[0]
        variables.store(m, alias.asname or first, module if alias.asname else _import(m, first))


def _import_from(m: Machine, node: ast.ImportFrom) -> None:
    name = importlib.util.resolve_name("." * node.level + (node.module or ""), m.frame.globals.get("__package__"))
    module = _import(m, name)
    for alias in node.names:
        if not hasattr(module, alias.name):
            _import(m, f"{name}.{alias.name}")
        variables.store(m, alias.asname or alias.name, attributes.get(m, module, alias.name))


def _nothing(m: Machine, node: ast.stmt) -> None:
    pass


_STATEMENTS: dict[type, Callable[[Machine, Any], Any]] = {
    ast.Assign: _assign,
    ast.AugAssign: _augmented,
    ast.Delete: _delete,
    ast.Expr: _expression,
    ast.If: _if,
    ast.While: lambda m, node: loops.while_statement(m, node),
    ast.For: lambda m, node: loops.for_statement(m, node),
    ast.Break: lambda m, node: leave("break"),
    ast.Continue: lambda m, node: leave("continue"),
    ast.Return: lambda m, node: leave("return", expressions.evaluate(m, node.value) if node.value else None),
    ast.Raise: lambda m, node: exceptions.raise_statement(m, node),
    ast.Assert: lambda m, node: exceptions.assert_statement(m, node),
    ast.Try: lambda m, node: exceptions.try_statement(m, node),
    ast.With: lambda m, node: exceptions.with_statement(m, node),
    ast.Match: lambda m, node: destructuring.match_statement(m, node),
    ast.FunctionDef: lambda m, node: variables.store(m, node.name, definitions.function(m, node)),
    ast.ClassDef: lambda m, node: variables.store(m, node.name, definitions.new_class(m, node)),
    ast.Import: _import_statement,
    ast.ImportFrom: _import_from,
    **dict.fromkeys((ast.Pass, ast.Global, ast.Nonlocal), _nothing),
}
