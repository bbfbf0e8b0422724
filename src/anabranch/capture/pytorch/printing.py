"""What PyTorch prints of a tensor besides its elements, which the tensors of a run do not carry."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from anabranch import torchlib
from anabranch.capture.interpreter.values import is_tensor
from anabranch.capture.python.examples import example_of
from anabranch.capture.pytorch import leaves, unrecorded
from anabranch.guards import Predicate
from anabranch.ir import INT, Node, Value, as_value, ops
from anabranch.ir.derivatives import is_differentiable, keeps_flag
from anabranch.ir.interface import patterns as p
from anabranch.torchlib import private

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_LEAF = "requires_grad=True"
Marks = tuple[str, str]  # What is printed before a tensor, and after its elements.


class Printed:
    """Prints as a tensor with a history would."""

    tensor: torch.Tensor
    marks: Callable[[int], Marks]
    which: int
    is_tracked: bool

    def __repr__(self) -> str:
        text, (prefix, suffix) = repr(self.tensor.detach()), self.marks(self.which)
        return prefix + (private.with_suffix(text, suffix) if suffix and self.is_tracked else text)

    def __format__(self, spec: str) -> str:
        is_number = self.tensor.ndim == 0 and not self.marks(self.which)[0]
        return format(self.tensor.detach(), spec) if is_number or spec else repr(self)


class _Call(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    position: int | None  # Of the tensor among the results. None if the call changed its first argument.
    records: bool


def note_producer(m: Machine, result: Any, function: Any, args: Any, kwargs: Any, mode: torchlib.Mode) -> None:
    name = getattr(function, "__name__", "")
    records = m.plan.tracks_gradients and mode.grad
    if args and is_tensor(args[0]) and (name == "__setitem__" or (result is args[0] and name.endswith("_"))):
        if records:
            m.producers[args[0]] = _Call(function, args, kwargs, None, True)
        return
    for position, value in enumerate(result if isinstance(result, tuple) else [result]):
        if is_tensor(value) and not any(value is arg for arg in args):
            m.producers.setdefault(value, _Call(function, args, kwargs, position, records))


def _suffix(tensor: torch.Tensor) -> str:
    return f"grad_fn=<{type(tensor.grad_fn).__name__}>" if tensor.grad_fn else _LEAF if tensor.requires_grad else ""


def _marks(tensor: Any) -> Marks:
    if tensor is None:
        return "", ""
    return "Parameter containing:\n" if isinstance(tensor, torch.nn.Parameter) else "", _suffix(tensor)


def _given_marks(m: Machine, x: Value) -> Marks | None:
    given = m.outside.by_value.get(x)
    if given is None or not isinstance(given.example, torch.Tensor):
        return None
    marks = _marks(given.example)
    m.outside.guard(given.source.step(given.source.path.apply(_marks)), Predicate.EQUALS, marks, "prints differently")
    return marks


def _is_tracked(m: Machine, x: Value) -> bool:
    """Whether the tensor may come from one that requires a gradient, as far as that shows before the graph is whole."""
    pending, seen = [x], {x}
    while pending:
        value = pending.pop()
        if value.is_scalar or (value.is_tensor and not value.dtype.is_float):
            continue
        given = m.outside.by_value.get(value)
        if (
            value in m.variables
            or (value.node is None and given is None)
            or (
                given
                and isinstance(given.example, torch.Tensor)
                and m.outside.ask(value, "requires_grad", "prints differently")
            )
        ):
            return True
        if value.node is not None and (value.node.op is not ops.detach or keeps_flag(value.node)):
            earlier = m.producers.get(value)
            written = (
                [arg for arg in earlier.args[1:] if is_tensor(arg)] if earlier and earlier.position is None else []
            )
            new = [other for other in (*value.node.inputs(), *written) if other not in seen]
            seen.update(new)
            pending += new
    return False


def _replayed(m: Machine, call: _Call) -> str:
    """PyTorch names the last step of a history, so that step is taken again on tensors like the example's."""

    def example(value: Any) -> Any:
        if type(value) is Value:
            made = example_of(m, value)
            return made.requires_grad_().clone() if value.is_tensor and _is_tracked(m, value) else made
        if type(value) is slice:
            return slice(*map(example, (value.start, value.stop, value.step)))
        if isinstance(value, (tuple, list)):
            return (list if type(value) is list else tuple)(map(example, value))
        return value

    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        args, kwargs = example(call.args), {name: example(value) for name, value in call.kwargs.items()}
        try:
            result = call.function(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError):  # Made-up data need not suit the operator.
            return ""
    return _suffix(args[0] if call.position is None else result[call.position] if isinstance(result, tuple) else result)


def _number(m: Machine, marks: Marks) -> int:
    known = m.plan.printed_marks
    known += [marks] * (marks not in known)
    return known.index(marks)


def _marks_of(m: Machine, x: Value) -> Marks:
    """Of a tensor that no branch or loop hands on, on the paths where it has a history."""
    call, given = m.producers.get(x), m.identities.first_name(x)
    if call and call.records and _is_tracked(m, x) and private.library_name(call.function) is None:
        return "", _replayed(m, call)
    if unrecorded.is_view(m, x) or (x in m.variables and not any(_given_marks(m, given) or ())):
        return "", _LEAF
    return _given_marks(m, given) or ("", "")


def _is_handed_on(m: Machine, x: Value) -> bool:
    if x in m.producers or x in m.variables or x in m.outside.by_value:
        return False
    return x.node is None or x.node.op in (ops.if_, ops.loop)


def as_printed(m: Machine, position: int, row: list[Any]) -> p.Pattern:
    """The pattern for a leaf of a text, which may add to the row. The tensors of a `Program` have no histories."""
    x = row[position]
    if m.plan.portable or not is_tensor(x) or not is_differentiable(x.type):
        return p.Leaf(position)

    def leaf(value: Any) -> p.Pattern:
        if not isinstance(value, Value):
            return p.Const(value)
        row.append(value)
        return p.Leaf(len(row) - 1)

    if not m.plan.tracks_gradients and x not in m.outside.by_value:
        m.taken_for_untracked.add(x)
    if _is_handed_on(m, x) and m.plan.tracks_gradients:
        which: Any = m.append(ops.scalar, [as_value(0), as_value(0)], {"fn": "add"}, [INT]).result
        m.unmarked[which.node] = x
    elif any(marks := _marks_of(m, x)):
        which = _number(m, marks)
    else:
        return p.Leaf(position)
    is_tracked = not m.plan.tracks_gradients or leaves.requires_grad(m, x)
    fields: dict[str, p.Pattern] = {
        "tensor": p.Leaf(position),
        "marks": p.Const(m.plan.printed_marks.__getitem__),
        "which": leaf(which),
        "is_tracked": leaf(is_tracked),
    }
    return p.Object(p.ClassRef.of(Printed), (), tuple(fields.items()))


def finish(m: Machine) -> None:
    """The graph is whole. Each printed tensor that branches and loops hand on is joined by the number of its marks."""
    wanted = m.unmarked
    nodes = list(m.module.walk()) if wanted else []
    loops = {param: node for node in nodes if node.op is ops.loop for param in node.regions[0].params}
    numbers: dict[Value, Value] = {}

    def carry(loop: Node, place: int) -> None:
        (body,) = loop.regions
        numbers[body.params[place]], numbers[loop.results[place]] = param, result = Value(INT), Value(INT, loop)
        body.params.append(param)
        loop.results.append(result)
        at = len(loop.operands)
        loop.operands.append(param)  # These two hold the place, since the search may add more.
        body.results.append(param)
        loop.operands[at], body.results[at] = number(loop.operands[place + 1]), number(body.results[place + 1])

    def number(x: Value) -> Value:
        node = x.node or loops.get(x)
        if x in numbers:
            return numbers[x]
        if node is None or not _is_handed_on(m, x):
            with m.inside(m.boundary.prologue, closed=True):
                numbers[x] = as_value(_number(m, _marks_of(m, x)))
        elif node.op is ops.loop:
            carry(node, (node.results if x.node else node.regions[0].params).index(x))
        else:
            sides = [number(region.results[node.results.index(x)]) for region in node.regions]
            for region, side in zip(node.regions, sides, strict=True):
                region.results.append(side)
            numbers[x] = Value(INT, node)
            node.results.append(numbers[x])
        return numbers[x]

    for node in nodes:
        if node in wanted:
            node.operands[0] = number(wanted[node])
