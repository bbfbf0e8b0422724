"""Hands calls on tensors to torchlib, and answers what it cannot know: identity, gradients, Python's protocols."""

from __future__ import annotations

import array
import collections
import enum
import re
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from anabranch import torchlib
from anabranch.capture import intrinsics, prelude
from anabranch.capture.arrays import dispatch as arrays
from anabranch.capture.arrays import held
from anabranch.capture.builtins import dicts, lists, numbers, text
from anabranch.capture.builtins.registry import builtin
from anabranch.capture.flow import abstract, iteration
from anabranch.capture.interpreter import attributes, calls
from anabranch.capture.interpreter.signals import Refusal
from anabranch.capture.interpreter.values import (
    ITEMS,
    MISSING,
    Array,
    Closure,
    Entity,
    Items,
    OpenTuple,
    Range,
    Record,
    Rows,
    class_of,
    is_tensor,
    put_together,
)
from anabranch.capture.pytorch import ambient, forward_mode, leaves, printing, reshaping, versions
from anabranch.capture.pytorch.random_generators import STATE, RandomGenerator, draw, has_state_in_graph
from anabranch.capture.training import kept_operands, variables
from anabranch.ir import BOOL, FLOAT, INT, DType, ListType, TensorType, Value, ops
from anabranch.torchlib import private

if TYPE_CHECKING:
    from anabranch.capture.interpreter.machine import Machine

# These take a list of run-time length as it is. For the others its length must be known.
_JOINS = {"stack", "cat", "concat", "concatenate"}
_TAKES_LISTS = {*_JOINS, "vstack", "hstack", "dstack", "column_stack", "row_stack", "pad_sequence"}
_SUBSCRIPTS = ("__getitem__", "__setitem__")
_TAKES_LISTS |= {*_SUBSCRIPTS, "split", "split_with_sizes"}
_TOLIST = "tolist"  # The label of the lists that PyTorch makes, by which they can get a pool.
_INFERS_DTYPE = ("tensor", "as_tensor", "asarray")
_TAKES_DATA = re.compile(r"tensor|as_tensor|asarray|from_numpy|new_tensor|new|\w*Tensor")


def _lower(m: Machine, value: Any, whole_lists: bool, is_data: bool = False) -> Any:
    """An argument as torchlib takes it. A NumPy scalar becomes a plain number, except in data, whose dtype it sets."""
    if type(value) is Value and value.type == BOOL and m.known(value) is not None:
        return m.known(value)
    if type(value) is Value or value is None:
        return value
    value = m.concrete(value)
    if type(value) is Array:
        return held.as_scalar_argument(m, value) if held.is_scalar(value) else held.tensor(m, value)
    if isinstance(value, tuple):
        parts = [_lower(m, part, whole_lists, is_data) for part in value]
        return torchlib.Size(parts) if class_of(value) is torch.Size else tuple(parts)
    if type(value) is slice:
        return slice(*(_lower(m, part, False) for part in (value.start, value.stop, value.step)))
    if iteration.is_iterator(value):
        m.throw(TypeError, "expected a sequence, not an iterator")
    if type(value) is Range:
        value = calls.call(m, list, (value,))
    if isinstance(value, (list, collections.deque)):
        found = lists.contents(m, value)
        if whole_lists and type(found) is Rows and _is_plain(found.item):
            return found.columns[0]
        return [_lower(m, item, whole_lists, is_data) for item in lists.static_items(m, value)]
    if type(value) is dict:
        return {key: _lower(m, item, False) for key, item in dicts.entries(m, value).items()}
    if isinstance(value, (Record, Entity)) and type(value) is not RandomGenerator:
        raise Refusal(f"a `{class_of(value).__name__}` that is made at run time is passed to PyTorch")
    if type(value) is not torch.Generator:
        m.outside.identify(value)
    if isinstance(value, (bytearray, memoryview, array.array)):
        m.outside.answer(bytes, value)
    if isinstance(value, np.generic):
        return value if is_data else held.as_scalar_argument(m, value)
    return value if isinstance(value, (enum.Enum, np.ndarray)) and not isinstance(value, int) else numbers.plain(value)


def _index(m: Machine, part: Any) -> Any:
    """PyTorch takes NumPy values in a list for one array, and an array that is no mask for ints."""
    part = m.concrete(part)
    found = lists.contents(m, part) if type(part) is list else None
    if type(found) is Items and any(held.is_numpy(m.refine(x)) and class_of(x) is not np.int64 for x in found.parts):
        part = m.concrete(calls.call(m, np.array, (part,)))
    if type(part) is Array and not held.is_scalar(part) and held.tensor(m, part).dtype not in (DType.bool, DType.uint8):
        return calls.call(m, torch.Tensor.long, (held.tensor(m, part),))
    return part


def _with_known_key(m: Machine, x: Any, key: Any, *rest: Any) -> tuple[Any, ...]:
    """A tuple has an index for each axis, so unlike a list it needs a known length."""
    key = lists.static_items(m, key) if type(key := m.concrete(key)) is OpenTuple else key
    if type(key) is tuple:
        return x, tuple(_index(m, part) for part in key), *rest
    items = getattr(lists.contents(m, key), "parts", ()) if type(key) is list else ()
    stands_for_tuple = any(class_of(m.refine(item)) is np.ndarray for item in items)
    return x, key if stands_for_tuple else _index(m, key), *rest


def _raise(m: Machine, value: Any, kind: type = OpenTuple) -> Any:
    """A result of torchlib as the interpreter holds it."""
    if type(value) is Value:
        if not value.is_list:
            return ops.known(value)
        return m.heap.new(kind, {ITEMS: Rows(_item_shape(m, value.type.item), (value,))}, _TOLIST)
    if type(value) is list:
        return lists.new(m, [_raise(m, item, kind) for item in value], _TOLIST)
    return put_together(class_of(value), [_raise(m, item) for item in value]) if isinstance(value, tuple) else value


def _is_plain(item: Any) -> bool:
    """Whether one IR list holds these items just as they are."""
    if (
        type(getattr(item, "model", None)) is list
        and item.keys == (ITEMS,)
        and isinstance(item.parts[0], abstract.Many)
    ):
        return _is_plain(item.parts[0].item)
    return isinstance(item, abstract.Leaf)


def _unlike_tensors(m: Machine, value: Any) -> tuple[tuple[torch.dtype, ...], tuple[int, ...]] | None:
    """For a list of run-time length whose tensors may differ in dtype or rank: those that their join may have."""
    value = m.concrete(value)
    found = lists.contents(m, value) if isinstance(value, list) else None
    options = abstract.alternatives(found.item) if type(found) is Rows else ()
    kinds = [x.type for x in options if isinstance(x, abstract.Leaf) and isinstance(x.type, TensorType)]
    if len(options) < 2 or len(kinds) < len(options) or len({kind.device for kind in kinds}) > 1:
        return None
    dtypes: list[torch.dtype] = []
    for dtype in (torchlib.to_torch_dtype(kind.dtype) for kind in kinds):
        dtypes += [dtype, *(torch.promote_types(dtype, other) for other in dtypes)]
    return tuple(dict.fromkeys(dtypes)), tuple(sorted({kind.rank for kind in kinds}))


def _placeholders(m: Machine, value: Any, is_joined: bool) -> tuple[type, ...]:
    """For a list of run-time length such as `[None] * n` that has been given other items: the classes it began with."""
    found = lists.contents(m, value) if isinstance(value := m.concrete(value), list) else None
    options = abstract.alternatives(found.item) if type(found) is Rows else ()
    kinds = {type(None) if isinstance(x, abstract.Same) and x.value is None else abstract.kind(x) for x in options}
    spare = {type(None): type(None)} | ({INT: int, FLOAT: float} if is_joined else {})
    return tuple(cls for kind, cls in spare.items() if kind in kinds) if kinds - spare.keys() else ()


def _mixes_numbers(m: Machine, value: Any) -> bool:
    """Whether this is a list of run-time length that may hold both ints and floats, and nothing else."""
    found = lists.contents(m, value) if isinstance(value := m.concrete(value), lists.BOTH) else None
    options = abstract.alternatives(found.item) if type(found) is Rows else ()
    return {abstract.kind(option) for option in options} == {INT, FLOAT}


def _model_row(m: Machine) -> Any:
    return lists.new(m, (), _TOLIST)


def _item_shape(m: Machine, type_: Any) -> abstract.AbstractValue:
    if not isinstance(type_, ListType):
        return abstract.Leaf(type_)
    return abstract.Parts((list, None, (ITEMS,)), (abstract.Many(_item_shape(m, type_.item)),), _model_row(m), (ITEMS,))


def _through_torchlib(m: Machine, name: str, emit: Callable[[], Any]) -> Any:
    def run() -> Any:
        try:
            return emit()
        except torchlib.Unsupported as error:
            raise Refusal(str(error)) from error

    return _raise(m, m.emit(run), list if name == "tolist" else OpenTuple)


def _call(m: Machine, function: Any, args: list[Any], kwargs: dict[str, Any], mode: torchlib.Mode) -> Any:
    name, owner = getattr(function, "__name__", ""), kwargs.get("generator", args[-1] if args else None)

    def emit() -> Any:
        start = len(m.region.nodes)
        result = torchlib.call(function, args, kwargs, mode)
        if m.training.variables:
            variables.require_no_leaf_written(m, m.region.nodes[start:])
        return result

    if not has_state_in_graph(m, owner):
        return _through_torchlib(m, name, emit)
    given = [m.heap.read(owner, STATE), *(arg for arg in args if arg is not owner)]
    named = {key: arg for key, arg in kwargs.items() if arg is not owner}
    result, state = _through_torchlib(m, name, lambda: draw(function, given, named, mode))
    m.heap.write(owner, STATE, state)
    return result


def dispatch(m: Machine, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")

    def prepare() -> Any:
        whole, is_data = name in _TAKES_LISTS or bool(_TAKES_DATA.fullmatch(name)), name in _INFERS_DTYPE
        for place, arg in enumerate(args if whole else ()):
            if classes := _placeholders(m, arg, name in _JOINS):
                filled = calls.call(m, prelude.pytorch.without_placeholders, (arg, classes))
                return dispatch(m, function, (*args[:place], filled, *args[place + 1 :]), kwargs)
        if name == "tolist" and m.heap.origin(_model_row(m)) in m.plan.pooled and m.concrete(args[0]).rank > 1:
            return calls.call(m, prelude.pytorch.row_by_row, args)
        if name in _JOINS and args and (kinds := _unlike_tensors(m, args[0])):
            return calls.call(m, prelude.pytorch.join_unlike, (function, *kinds, *args), kwargs)
        if _TAKES_DATA.fullmatch(name) and (made := arrays.tensor_from(m, function, args, kwargs)) is not MISSING:
            return made
        if _TAKES_DATA.fullmatch(name) and args and _mixes_numbers(m, args[-1]):
            return calls.call(m, prelude.pytorch.from_mixed_numbers, (function, *args), kwargs)
        if name not in _SUBSCRIPTS and any(
            type(m.concrete(x)) is Array and not held.is_scalar(m.concrete(x)) for x in args
        ):
            return arrays.call(m, function, args, kwargs)
        given = [_lower(m, x, whole, is_data) for x in (_with_known_key(m, *args) if name in _SUBSCRIPTS else args)]
        named, mode = {key: _lower(m, x, whole, is_data) for key, x in kwargs.items()}, ambient.mode(m)
        tracked, region, start = named.pop("requires_grad", False), m.region, len(m.region.nodes)
        result = _call(m, function, given, named, mode)
        printing.note_producer(m, result, function, given, named, mode)
        if tracked:
            return m.each(result, lambda x: leaves.new_leaf(m, x))
        if mode.autocast:
            m.under_autocast.update(node for node in region.nodes[start:] if node.op is ops.opaque)
        if m.forward_variables:
            forward_mode.check_call(m, name, (given, named), result, mode)
        records = mode.grad and m.plan.tracks_gradients
        return kept_operands.note(m, name, (given, named), result, region.nodes[start:]) if records else result

    return m.operation(prepare)


def row(m: Machine, x: Value, position: Any) -> Any:
    """A row that is known to exist."""
    if x.dtype.is_float and not ambient.mode(m).grad:
        x = ops.detach(x, keeps_flag=True)
    return ops.select(x, position, axis=0)


def outside_tensor(m: Machine, tensor: torch.Tensor) -> Value:
    return m.outside.adopt(tensor, m.outside.constant(tensor, "a cached tensor"))


def python_class(m: Machine, value: Any) -> type:
    """`type(value)`, which for a tensor may be `Parameter`."""
    if type(value) is OpenTuple:
        return tuple
    found = m.outside.by_value.get(m.identities.as_given(value)) if type(value) is Value else None
    if is_tensor(value) and variables.is_parameter(m, value):
        return torch.nn.Parameter
    if found is None or not isinstance(found.example, torch.Tensor):
        return class_of(value)
    if found.value not in m.outside.optional and not m.plan.portable:
        m.outside.guard_class(found.source, type(found.example))
    return type(found.example)


def attribute(m: Machine, x: Value, name: str) -> Any:
    if name == "data":
        return ops.detach(x)
    if name == "requires_grad":
        return leaves.requires_grad(m, x)
    if name == "__class__":
        return python_class(m, x)
    if name == private.VERSION:
        return m.operation(lambda: versions.read(m, x))
    if name == "volatile":
        calls.call(m, warnings.warn, ("volatile was removed (Variable.volatile is always False)",))
        return False
    if name == "grad":
        return variables.gradient(m, m.identities.as_given(x) if m.identities.retired else x)
    if name in ("is_leaf", "grad_fn"):
        return m.operation(lambda: (variables.is_leaf if name == "is_leaf" else variables.gradient_function)(m, x))
    if name in ("register_hook", "register_post_accumulate_grad_hook", "retain_grad"):
        raise Refusal(f"`Tensor.{name}` is not part of a graph", "use `torch.autograd.grad`, or do this outside")
    given, found = m.outside.by_value.get(m.identities.as_given(x)), attributes.lookup(m, torch.Tensor, name)
    given = given if given is not None and isinstance(given.example, torch.Tensor) else None
    if found is not MISSING and (given is None or name not in vars(given.example)):
        if callable(found) or isinstance(found, (Closure, classmethod)):
            return attributes.bind(m, found, x, torch.Tensor)
        if type(found) is property and not found.fget.__module__.startswith("torch."):
            return calls.call(m, found.fget, (x,))
        return m.operation(lambda: _through_torchlib(m, name, lambda: torchlib.attribute(x, name, ambient.mode(m))))
    if given is None:
        m.identities.assume_plain(x, name)
        return MISSING
    source = given.source.attribute(name)
    return m.outside.adopt(getattr(given.example, name, MISSING), source._replace(argument=False))


def assign(m: Machine, x: Value, name: str, value: Any) -> None:
    if name == "requires_grad":
        m.operation(lambda: leaves.set_requires_grad(m, x, value))
    elif name == "grad":
        m.operation(lambda: variables.assign_gradient(m, x, None if value is MISSING else value))
    elif name == "data":
        m.operation(lambda: reshaping.set_data(m, x, value))
    elif not name.startswith(private.COMPILER_HINT):
        raise Refusal(f"the attribute `{name}` of a tensor is set", "keep the value in a variable or a dict")


@builtin(intrinsics.afresh)
def _afresh(m: Machine, function: Any, *args: Any) -> Any:
    outer, m.memory = m.memory, {}
    try:
        return calls.call(m, function, args)
    finally:
        m.memory = outer


@builtin(torch.Tensor.__len__)
def _length(m: Machine, x: Value) -> Any:
    return x.size(0) if x.rank else m.throw(TypeError, "len() of a 0-d tensor")


builtin(torch.Tensor.__iter__)(lambda m, x: iteration.iterator(m, x))
builtin(torch.Tensor.__format__)(lambda m, x, spec: text.formatted(m, x, "", spec))
builtin(torch.Tensor.__repr__)(lambda m, x: text.formatted(m, x, "r"))
builtin(torch.is_tensor)(lambda m, value: is_tensor(m.concrete(value)))
builtin(intrinsics.of_rank)(lambda m, x, rank: x if (x := m.concrete(x)).rank == rank else None)
