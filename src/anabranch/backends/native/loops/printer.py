"""The loop IR as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from anabranch.backends.native import loops
from anabranch.backends.native.loops import Block, Buffer, Expr, Var, expressions

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}


def program_text(program: loops.Program) -> str:
    functions = ("\n".join([f"function {name}:", *_indented(body)]) for name, body in program.functions.items())
    return "\n\n".join([*map(procedure_text, program.procedures), *functions])


def block_text(block: Block) -> str:
    return "\n".join(line for statement in block for line in _lines(statement))


def _indented(block: Block) -> list[str]:
    return ["    " + line for statement in block for line in _lines(statement)] or ["    pass"]


def procedure_text(procedure: loops.Procedure) -> str:
    lines = [f"procedure {procedure.name}({', '.join(map(_typed, procedure.parameters))}):"]
    if split := procedure.split:
        lines.append(f"    low, high = a piece of {text(split.extent)}, in multiples of {split.grain}")
    results = _list(value for _, value in procedure.results)
    return "\n".join([*lines, *_indented(procedure.body), *([f"    return {results}"] if results else [])])


def _typed(symbol: loops.Symbol) -> str:
    if isinstance(symbol, Buffer):
        return f"{symbol.name}: {symbol.storage}[]"
    return f"{symbol.name}: {symbol.dtype}" + " vector" * symbol.is_vector


def _list(operands: Iterable[Any], moves: frozenset[Buffer] = frozenset()) -> str:
    return ", ".join(text(operand, moves) for operand in operands)


def _size(size: loops.Poly) -> str:
    parts = []
    for atoms, scale in sorted(size.terms, key=lambda term: (term[1] < 0, not term[0])):
        factors = [str(abs(scale))] * (abs(scale) != 1 or not atoms) + [*map(_operand, atoms)]
        parts.append(("- " if scale < 0 else "+ ") + " * ".join(factors))
    return " ".join(parts).removeprefix("+ ")


def _operand(expr: Expr) -> str:
    text = _expr(expr)
    return f"({text})" if expr.kind in (*_INFIX, "index") and not text.isidentifier() else text


def _expr(expr: Expr) -> str:
    if isinstance(expr, Var):
        return expr.name
    if expr.kind in ("const", "index"):
        return text(expr.address) if expr.kind == "index" else repr(expr.detail)
    if expr.kind in _INFIX:
        return f" {_INFIX[expr.kind]} ".join(map(_operand, expr.operands))
    if expr.kind in ("load", "element"):
        return f"{text(expr.detail or expr.operands[0])}[{text(expr.address)}]"
    if expr.kind == "reduce":
        return f"{expr.detail[0]}({_list(expr.operands)} for {_axes(expr.detail[1])})"
    parts = [*map(_expr, expr.operands)]
    if expr.kind in ("load_lanes", "gather"):
        parts.insert(0, f"{expr.detail.name}[{text(expr.address)}]")
    elif expr.detail or expr.kind == "natural":
        parts.insert(0, text(expr.detail or expr.address))
    return f"{expr.dtype if expr.kind == 'cast' else expr.kind}({', '.join(parts)})"


def _axes(axes: loops.Axes) -> str:
    return ", ".join(f"{axis.name} < {text(extent)}" for axis, extent in axes)


def text(x: Any, moves: frozenset[Buffer] = frozenset()) -> str:
    """Of an operand, a place or a size."""
    match x:
        case Expr():
            return _expr(x)
        case loops.Poly():
            return _size(x)
        case Buffer(name) | loops.Option(name):
            return name
        case loops.Pointer(buffer, offset):
            return buffer.name if offset == 0 else f"&{buffer.name}[{text(offset)}]"
        case loops.Take(buffer) if buffer in moves:
            return f"move {buffer.name}"
        case loops.Own(buffer, source) if source:
            return f"own {buffer.name} from {text(loops.Take(source), moves)}"
        case loops.OnBuffer(buffer):
            return f"{type(x).__name__.lower()} {buffer.name}"
        case loops.Out(variable):
            return f"out {variable.name}"
        case loops.Words(parts) | loops.Results(parts):
            return f"{type(x).__name__.lower()}({_list(parts, moves)})"
        case loops.Record(name, values):
            return name + text(values)
        case dict():
            return f"({', '.join(f'{name}={text(value)}' for name, value in x.items() if value is not None)})"
        case list() | tuple():
            return f"[{_list(x)}]"
        case loops.Signature(types):
            return f"types({_list(types)})"
        case loops.Message(message, numbers):
            return _list([repr(message), *numbers])
        case loops.RunState(name, number):
            return f"{name} {number}" if name == "constant" else name
    return "_" if x is None else str(x)


def _in(lanes: Expr | None) -> str:
    return "" if lanes in (None, loops.LANES) else f" in {text(lanes)} lanes"


def _lines(statement: loops.Statement) -> list[str]:
    lines = [f"{'stack' if x.on_stack else 'new'} {_typed(x)} of {text(x.size)} bytes" for x in statement.allocates]
    match statement:
        case loops.Alloc():
            return lines
        case loops.Kernel(axes, outputs):
            return [*lines, f"kernel {_axes(axes)}".strip() + ":", *_indented(_with_names(outputs))]
        case loops.If(condition, then, otherwise):
            rest = ["else:", *_indented(otherwise)] if otherwise else []
            return [f"if {text(condition)}:", *_indented(then), *rest]
        case loops.Parallel(tasks):
            inner = ([f"task {number}:", *_indented(task.body)] for number, task in enumerate(tasks))
            return ["parallel:", *("    " + line for task in inner for line in task)]
    return [*lines, _line(statement), *(line for block in statement.blocks for line in _indented(block))]


def _with_names(outputs: Sequence[loops.Output]) -> Block:
    """Written out as trees, the expressions of a kernel could be exponentially long."""
    nodes = expressions.walk(loops.roots(outputs))
    names: dict[Expr, Expr] = {}
    readers = Counter([*loops.roots(outputs), *(child for node in nodes for child in node.children())])
    lets: Block = []
    for node in nodes:
        if readers[node] > 1 and node.operands:
            lets.append(let := loops.Let(Var(f"e{len(lets)}", node.dtype), expressions.substitute(node, names)))
            names[node] = let.variable
    return [*lets, *(replace(out, value=expressions.substitute(out.value, names)) for out in outputs)]


def _line(statement: loops.Statement) -> str:
    moves = statement.moves
    match statement:
        case loops.Let(variable, value, lanes):
            return f"{_typed(variable)} = {text(value)}{_in(lanes)}"
        case loops.Assign(pairs):
            places, values = _list(place for place, _ in pairs), _list((value for _, value in pairs), moves)
            return f"{places} = {values}" if pairs else "pass"
        case loops.Store(buffer, address, value, combine, _, stride, lanes):
            how = f" by {text(stride)}" * (lanes is not None) + (" " if combine == "set" else f" {combine}")
            return f"{buffer.name}[{text(address)}]{how}= {text(value)}{_in(lanes)}"
        case loops.Fold(total, fn, value, place, at):
            return f"{total.name} {fn}= {text(value)}" + (f", with {place.name} = {text(at)}" if place else "")
        case loops.SetElement(row, index, value):
            return f"{row.name}[{text(index)}] = {text(value)}"
        case loops.CopyRow(row, length, buffer, address, is_store, stride, lanes):
            memory = f"{buffer.name}[{text(address)}:]" + f" by {text(stride)}" * (lanes is not None)
            sides = [f"{row.name}[:{length}]", memory]
            return " = ".join(sides[::-1] if is_store else sides) + _in(lanes)
        case loops.Call(routine, arguments, result, unless, cache):
            call = f"{text(result)} = " * (result is not None) + f"{routine.name}({_list(arguments, moves)})"
            return call + (f" unless {text(unless)}" if unless else "") + " once" * (cache is not None)
        case loops.Check(condition, error, arguments):
            return f"check {text(condition)} else {error.name}({_list(arguments)})"
        case loops.Launch(procedure, arguments, results):
            return f"{_list(results)} = " * bool(results) + f"{procedure.name}({_list(arguments)})"
        case loops.GetItem(items, position, places):
            return f"{_list(places)} = {items.name}[{text(position)}]"
        case loops.PutItem(routine, items, position, values):
            return f"{routine.name}({items.name}, {text(position)}) = {_list(values, moves)}"
        case loops.Commit(result, _, _, values):
            return f"commit {result} = {_list(values, moves) or '_'}"
        case loops.While(condition, _, _, inductions):
            notes = (
                f"{x.variable.name} from {text(x.start)} by {x.step}, below {_list(x.limits) or '_'}"
                for x in inductions
            )
            return f"while {condition.name}:" + "".join(f"  # {note}" for note in notes)
        case loops.For(counter, start, stop, _, _, step, reach):
            by = f" by {text(step)}" * (step != 1)
            return f"for {counter.name} in {text(counter if start is None else start)} .. {text(stop - reach)}{by}:"
        case loops.Reduce(accumulators, _, is_speculative):
            each = (
                f"{total.name} by {fn}" + (f" at {place.name}" if place else "") for fn, total, place in accumulators
            )
            return f"reduce {', '.join(each)}{', speculatively' * is_speculative}:"
        case loops.Try(outcome):
            return f"{outcome.name} = try:"
    operands = [x.variable if isinstance(x, loops.Out) else x for x in (*statement.operands(), *statement.changed())]
    return f"{type(statement).__name__.lower()} {_list(operands, moves)}".strip()
