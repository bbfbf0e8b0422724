"""Rewrites a function's syntax tree into the fewer forms that the interpreter knows."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING, Any

from anabranch.capture import intrinsics

ITERABLE, RESULT, INNER = ".iterable", ".result", ".inner"


class Comprehension(ast.expr):
    """A call of `function` on the outermost iterable."""

    _fields = ("function", "iterable")
    function: ast.FunctionDef
    iterable: ast.expr

    if TYPE_CHECKING:

        def __init__(self, function: ast.FunctionDef, iterable: ast.expr) -> None: ...


def _name(name: str, store: bool = False) -> ast.Name:
    return ast.Name(name, ast.Store() if store else ast.Load())


def _function(name: str, arguments: ast.arguments, body: list[Any], origin: ast.AST) -> ast.FunctionDef:
    made = ast.FunctionDef(name=name, args=arguments, body=body, decorator_list=[])
    return ast.fix_missing_locations(ast.copy_location(made, origin))


def _call(function: Any, argument: ast.expr) -> ast.Call:
    return ast.Call(ast.Constant(function), [argument], [])


def _delegation(iterable: ast.expr, origin: ast.AST) -> ast.For:
    """The loop for a `yield from`. Its `yield` knows the loop, to pass on what is sent or thrown there."""
    step = ast.Expr(ast.Yield(_name(RESULT)))
    loop = step.delegation = ast.For(_name(RESULT, True), iterable, [step], [])  # type: ignore[attr-defined]
    return ast.fix_missing_locations(ast.copy_location(loop, origin))


class Lambda(ast.expr):
    _fields = ("function",)
    function: ast.FunctionDef

    if TYPE_CHECKING:

        def __init__(self, function: ast.FunctionDef) -> None: ...


class _Desugarer(ast.NodeTransformer):
    def __init__(self, owner: str) -> None:
        self.owner = owner

    def mangled(self, name: str) -> str:
        private = name.startswith("__") and not name.endswith("__") and self.owner.strip("_")
        return f"_{self.owner.lstrip('_')}{name}" if private else name

    def visit_Name(self, node: ast.Name) -> ast.AST:
        node.id = self.mangled(node.id)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        node.attr = self.mangled(node.attr)
        return self.generic_visit(node)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        node.arg, node.annotation = self.mangled(node.arg), None
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.name, node.returns = self.mangled(node.name), None
        return self.generic_visit(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        fields = [s.target.id for s in node.body if isinstance(s, ast.AnnAssign) and isinstance(s.target, ast.Name)]
        node.annotated = fields  # type: ignore[attr-defined]
        return _Desugarer(node.name).generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
        return self.visit(ast.copy_location(plain, node))

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        body = [ast.copy_location(ast.Return(node.body), node.body)]
        return ast.copy_location(Lambda(self.visit(_function("<lambda>", node.args, body, node))), node)

    def visit_With(self, node: ast.With) -> ast.AST:
        if len(node.items) > 1:
            node.items, node.body = node.items[:1], [ast.copy_location(ast.With(node.items[1:], node.body), node)]
        return self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        if isinstance(node.value, ast.YieldFrom):
            return self.visit(_delegation(node.value.value, node))
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign | ast.Return) -> Any:
        if not isinstance(node.value, ast.YieldFrom):
            return self.generic_visit(node)
        start = ast.Assign([_name(INNER, True)], _call(iter, node.value.value))
        node.value = _call(intrinsics.result_of, _name(INNER))
        steps = ast.copy_location(start, node), _delegation(_name(INNER), node), node
        return [self.visit(ast.fix_missing_locations(step)) for step in steps]

    visit_Return = visit_Assign

    def comprehension(self, node: Any) -> ast.AST:
        result = _name(RESULT)
        start: Any
        inner: Any
        if isinstance(node, ast.GeneratorExp):
            start, inner = None, ast.Expr(ast.Yield(node.elt))
        elif isinstance(node, ast.DictComp):
            setter = ast.Attribute(result, "__setitem__", ast.Load())
            start, inner = ast.Dict([], []), ast.Expr(ast.Call(setter, [node.key, node.value], []))
        else:
            start, adder = (
                (ast.List([], ast.Load()), "append") if isinstance(node, ast.ListComp) else (ast.Set([]), "add")
            )
            inner = ast.Expr(ast.Call(ast.Attribute(result, adder, ast.Load()), [node.elt], []))
        for clause in reversed(node.generators):
            for test in reversed(clause.ifs):
                inner = ast.If(test, [inner], [])
            inner = ast.For(
                clause.target, _name(ITERABLE) if clause is node.generators[0] else clause.iter, [inner], []
            )
        body = [ast.Assign([_name(RESULT, True)], start), inner, ast.Return(result)] if start else [inner]
        if shared := [n.target.id for n in ast.walk(node) if isinstance(n, ast.NamedExpr)]:
            body.insert(0, ast.Nonlocal(shared))
        arguments = ast.arguments([], [ast.arg(ITERABLE)], None, [], [], None, [])
        function = self.visit(_function("<comprehension>", arguments, body, node))
        return ast.copy_location(Comprehension(function, self.visit(node.generators[0].iter)), node)

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = comprehension


def desugar(node: ast.FunctionDef | ast.Lambda, owner: str) -> ast.FunctionDef:
    """In place, it removes lambdas, comprehensions, `yield from`, annotations, private names and `with a, b`."""
    made = _Desugarer(owner).visit(node)
    return made.function if isinstance(made, Lambda) else made
