"""What PyTorch prints of a tensor besides its elements, which the tensors of a run do not carry."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from anabranch import torchlib
from anabranch.capture.builtins import python_calls
from anabranch.capture.interpreter.values import is_tensor
from anabranch.guards import Predicate
from anabranch.ir import Value, ops
from anabranch.ir.interface import patterns as p
from anabranch.torchlib import private

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_LEAF = "requires_grad=True"


class Printed:
    """Prints as a tensor with a history would."""

    tensor: torch.Tensor
    prefix: str
    suffix: str

    def __repr__(self) -> str:
        text = repr(self.tensor.detach())
        return self.prefix + (private.with_suffix(text, self.suffix) if self.suffix else text)

    def __format__(self, spec: str) -> str:
        is_number = self.tensor.ndim == 0 and not self.prefix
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


def _marks(tensor: Any) -> tuple[str, str]:
    if tensor is None:
        return "", ""
    return "Parameter containing:\n" if isinstance(tensor, torch.nn.Parameter) else "", _suffix(tensor)


def _given_marks(m: Machine, x: Value) -> tuple[str, str] | None:
    given = m.outside.by_value.get(x)
    if given is None or not isinstance(given.example, torch.Tensor):
        return None
    marks = _marks(given.example)
    m.outside.guard(given.source.step(given.source.path.apply(_marks)), Predicate.EQUALS, marks, "prints differently")
    return marks


def _is_tracked(m: Machine, x: Value) -> bool:
    """Whether the tensor comes from one that requires a gradient, as far as that shows before the graph is whole."""
    pending, seen = [x], {x}
    while pending:
        value = pending.pop()
        if value.is_scalar or (value.is_tensor and not value.dtype.is_float):
            continue
        given = m.outside.by_value.get(value)
        if value in m.variables or (
            given
            and isinstance(given.example, torch.Tensor)
            and m.outside.ask(value, "requires_grad", "prints differently")
        ):
            return True
        if value.node is not None and value.node.op is not ops.detach:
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
            made = python_calls.example_of(m, value)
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


def as_printed(m: Machine, position: int, x: Value) -> p.Pattern:
    """The pattern for a leaf of a text. The tensors of a `Program` have no histories."""
    if m.plan.portable or not is_tensor(x):
        return p.Leaf(position)
    call = m.producers.get(x)
    if call and call.records and _is_tracked(m, x) and private.library_name(call.function) is None:
        marks = "", _replayed(m, call)
    elif x in m.variables and not any(_given_marks(m, m.identities.renamed.get(x, x)) or ()):
        marks = "", _LEAF
    else:
        marks = _given_marks(m, m.identities.renamed.get(x, x)) or ("", "")
    if not any(marks):
        return p.Leaf(position)
    fields = ("tensor", p.Leaf(position)), ("prefix", p.Const(marks[0])), ("suffix", p.Const(marks[1]))
    return p.Object(p.ClassRef.of(Printed), (), fields)
