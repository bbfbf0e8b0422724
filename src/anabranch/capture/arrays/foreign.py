"""Calls that NumPy itself makes when the graph runs.

A trial on small arrays gives the class, dtype and rank of the result by NumPy's own rules, and each run checks them.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from anabranch import torchlib
from anabranch.capture.arrays import held
from anabranch.capture.builtins import dicts
from anabranch.capture.flow import abstract, failures, packing, pinning
from anabranch.capture.interpreter import constants
from anabranch.capture.interpreter.signals import Exit, Refusal
from anabranch.capture.interpreter.values import DEAD, ITEMS, Array, Order, class_of
from anabranch.capture.plan import NumPy
from anabranch.capture.pytorch import autograd, leaves
from anabranch.capture.world import patterns
from anabranch.errors import CaptureError
from anabranch.ir import ListType, TensorType, Type, Value, ops, sizes, structure, types
from anabranch.ir.derivatives import is_differentiable
from anabranch.ir.explaining import EAGER_REMEDY, explain
from anabranch.ir.interface import matching, ndarrays
from anabranch.ir.interface import patterns as p

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

_NOT_WRITABLE = re.compile("read-only|not acceptable|not writeable")
_GUESSES = ((3, 1), (2, 0), (4, 2), (1, 1), (8, 8))  # For sizes, and for ints, that only a run can tell.


def _example(examples: Mapping[Any, int], type_: Type, size: int, integer: int) -> Any:
    def known(dim: Any, guess: int) -> Any:
        symbols = sizes.symbols(dim) if dim is not None else ()
        return guess if dim is None else sizes.substitute(dim, {x: examples.get(x, guess) for x in symbols})

    if isinstance(type_, ListType):
        return [_example(examples, type_.item, size, integer) for _ in range(size)]
    if not isinstance(type_, TensorType):
        return {int: known(type_.value, integer), float: 0.5, bool: True}[type_.kind]
    shape = [known(dim, size) for dim in type_.shape]
    made = torch.full(shape, 0.5 if type_.dtype.is_float else integer, device=type_.device)
    if type_.dtype.is_float and type_.rank > 1:  # A matrix that can be inverted and factored.
        made = made + torch.eye(*shape[-2:], device=type_.device)
    return made.to(torchlib.to_torch_dtype(type_.dtype))


def _below(tag: Any, count: int) -> Any:
    return [_below(each, count) for each in tag] if type(tag) is list else tag % count


def shape_of_numbers(value: Any) -> abstract.AbstractValue:
    """For a real tensor, NumPy value or number. None for anything else."""
    if isinstance(value, torch.Tensor):
        return abstract.Leaf(types.erase(torchlib.type_of(value)))
    if ndarrays.fits(value):
        kind: Any = Array, type(value)
        return abstract.Parts(kind, (shape_of_numbers(ndarrays.to_tensor(value)),))
    return abstract.Leaf(type_) if (type_ := abstract.number_type(value)) else None


def _shape(value: Any) -> abstract.AbstractValue:
    if shape := shape_of_numbers(value):
        return shape
    if isinstance(value, tuple):
        return abstract.Parts(class_of(value), tuple(map(_shape, value)))
    if type(value) is list:
        return abstract.Parts(
            (list, None, (ITEMS,)), (abstract.Many(abstract.Unifier().item(*map(_shape, value))),), [], (ITEMS,)
        )
    if value is None or value is NotImplemented or isinstance(value, (np.dtype, type)):
        return abstract.Same(value)
    raise Refusal(f"NumPy gives a `{type(value).__name__}` here, with contents that a graph cannot hold")


def _arrays_in(value: Any) -> Iterator[np.ndarray]:
    if isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _arrays_in(item)
    elif isinstance(value, np.ndarray) or (isinstance(value, torch.Tensor) and value.dtype is not torch.bfloat16):
        yield ndarrays.from_tensor(value, np.ndarray)


def _own(leaf: Any) -> Any:
    if type(leaf) is list:
        return [_own(item) for item in leaf]
    return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf


def any_requires_grad(m: Machine, x: Value) -> Any:
    if not x.is_list:
        return x.is_tensor and leaves.requires_grad(m, x)

    def look(position: Value, found: Value) -> list[Any]:
        return [found | any_requires_grad(m, ops.list_get(x, position))]

    return structure.count_up(ops.list_len(x), [False], look)[0]


def read_only(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    view = value.view()
    view.flags.writeable = False
    return view


def writes_to_an_array(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the call would, as with a positional `out` or with `copy=False`. It is tried on read-only views."""
    if isinstance(owner := getattr(function, "__self__", None), np.ndarray):
        function = getattr(read_only(owner), function.__name__)
    elif isinstance(function, np.ufunc) or not any(isinstance(x, np.ndarray) for x in (*args, *kwargs.values())):
        return False
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            function(*map(read_only, args), **{key: read_only(value) for key, value in kwargs.items()})
        except Exception as error:  # The call itself raises any other error again.
            return isinstance(error, ValueError) and bool(_NOT_WRITABLE.search(str(error)))
    return False


class Call:
    """A call with its trial. Make it inside an operation."""

    has_effect = False

    def __init__(self, m: Machine, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.m, self.function = m, function
        self.name = f"numpy.{getattr(function, '__name__', 'function').strip('_')}"
        self.pattern, self.operands = patterns.of_value(m, (tuple(args), dicts.new(m, kwargs)), others=self._constant)
        self._try()

    def _constant(self, value: Any) -> p.Pattern:
        if not (constants.is_frozen(value) or isinstance(value, (type, enum.Enum, Order)) or constants.is_pure(value)):
            raise Refusal(f"`{self.name}` is given run-time values and a `{type(value).__name__}`")
        return p.Const(value)

    def _try(self) -> None:
        errors = []
        # A size of the example may have to equal one that only a run knows.
        for examples, guess in itertools.product((self.m.outside.examples, {}), _GUESSES):
            self.row = [_example(examples, operand.type, *guess) for operand in self.operands]
            for choice in (x for x in p.walk(self.pattern) if isinstance(x, p.Choice)):
                self.row[choice.tag] = _below(self.row[choice.tag], len(choice.options))
            self.given = p.build(self.pattern, self.row)
            before = [array.tobytes() for array in _arrays_in(self.row)]
            self.writes = writes_to_an_array(self.function, *self.given)
            try:
                self.result = self._quietly(self.given)
            except Exception as error:
                errors.append(error)
                continue
            if not self.writes and before != [array.tobytes() for array in _arrays_in(self.row)]:
                raise self._unknown_write()
            return
        for kind in (TypeError, AttributeError):  # No size or value has a say in those.
            if all(isinstance(error, kind) for error in errors):
                self.m.throw(kind, str(errors[0]))
        cause = f"the result of `{self.name}` is not known, since a trial failed: {errors[0]}"
        if len(self.m.scopes) == 1 or self.m.plan.portable or len(set(map(str, errors))) > 1:
            raise Refusal(cause)
        # It seems to fail whatever the sizes, but a run may never take this path.
        self._opaque(lambda result: [], ())
        self.m.require(False, cause)
        raise Exit(DEAD)

    def written_place(self) -> int | str:
        """The position or the keyword of the array that the call writes, which must be its result too."""
        named = [*reversed([*enumerate(self.given[0])]), *self.given[1].items()]
        for place in (place for place, value in named if value is self.result):
            return place
        raise self._unknown_write()

    def _unknown_write(self) -> Refusal:
        return Refusal(f"`{self.name}` writes to an argument here", "use the result of a call that makes a copy")

    def _quietly(self, given: Any) -> Any:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            return self.function(*given[0], **given[1])

    def _shape(self) -> abstract.AbstractValue:
        """The dtype of an empty list is float64, whatever its items would be."""
        shape, lists = _shape(self.result), [operand for operand in self.operands if operand.is_list]
        if not lists:
            return shape
        try:
            other = _shape(self._quietly(p.build(self.pattern, [[] if type(x) is list else x for x in self.row])))
        except (ValueError, TypeError, IndexError, ArithmeticError):  # The run raises it too.
            return shape
        differs = abstract.outline(other) != abstract.outline(shape)
        return other if differs and self.m.decide(ops.list_len(lists[0]).eq(0)) else shape

    def _prefer_constants(self) -> None:
        """A call of NumPy cannot be saved, so a `Program` would rather have its input sizes pinned."""
        m = self.m
        if m.plan.portable and not (m.outside.holds_arrays or self.has_effect):
            if all(operand.is_scalar for operand in self.operands):
                for operand in self.operands:
                    pinning.pin_inputs(m, operand, "NumPy computes with it")
            held.prefer(m, NumPy.CONSTANTS)

    def require_no_gradients(self) -> None:
        in_arrays = [x for x in p.walk(self.pattern) if isinstance(x, p.Object) and x.cls.base in ndarrays.BASES]
        plain = {at for array in in_arrays for at in p.leaves(array)}
        given = [x for at, x in enumerate(self.operands) if at not in plain and is_differentiable(x.type)]
        for x in given if autograd.records(self.m) else ():
            cause = f"`{self.name}` is given a tensor that requires grad"
            self.m.require(ops.apply("not", any_requires_grad(self.m, x)), cause, "call `detach()` first")

    def _real_function(self) -> Callable[..., Any]:
        return self.function

    def _opaque(self, flatten: Callable[[Any], list[Any]], results: Sequence[Type]) -> Sequence[Value]:
        m, function, pattern = self.m, self._real_function(), self.pattern
        settings = dict(m.concrete(m.heap.read(m.ambient, "NumPy error")))

        def run(*operands: Any) -> list[Any]:
            args, kwargs = p.build(pattern, operands)
            with np.errstate(**settings) if settings else contextlib.nullcontext():
                return flatten(function(*args, **kwargs))

        def emit() -> Any:
            return ops.opaque(*operands, name=self.name, function=run, results=tuple(results), effect=self.has_effect)

        operands = [ops.detach(x) if x.is_tensor else x for x in self.operands]
        return failures.emit_effect(m, emit) if self.has_effect else m.emit(emit)

    def emit(self) -> Any:
        self._prefer_constants()
        shape = self._shape()
        results = packing.leaf_types(shape, True)
        match = matching.matcher(patterns.of_shape(shape, itertools.count()), results, numpy=False)
        cause = f"the dtype, rank or number of the results of `{self.name}` depends on the data"
        message = explain(cause, EAGER_REMEDY, self.m.location)

        def flatten(result: Any) -> list[Any]:
            found: list[Any] = [None] * len(results)
            try:
                match(ndarrays.shareable(result), found)
            except matching.Mismatch:
                raise CaptureError(message) from None
            return _own(found)

        found = self._with_sharing(self._opaque(flatten, results))
        return packing.realise(self.m.heap, packing.fill(shape, iter(found), True))

    def _with_sharing(self, found: Sequence[Value]) -> list[Value]:
        """The graph has a copy of what NumPy gave as a view, so a write to either is refused."""
        outputs = list(_arrays_in(self.result))

        def is_shared(value: Any) -> bool:
            return any(np.may_share_memory(a, b) for a in _arrays_in(value) for b in outputs)

        if not is_shared(self.given):
            return list(found)
        bases = [operand for operand, example in zip(self.operands, self.row, strict=True) if is_shared(example)]
        return [_parted(x, bases) for x in found]


def _parted(x: Value, bases: Sequence[Value]) -> Value:
    if not x.is_list:
        return ops.arranged(x, *bases, rule="parted") if x.is_tensor else x

    def add(position: Value, items: Value) -> list[Value]:
        return [ops.list_append(items, _parted(ops.list_get(x, position), bases))]

    return structure.count_up(ops.list_len(x), [ops.list_new(item=x.type.item)], add)[0]
